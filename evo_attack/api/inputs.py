"""What the verbs share in taking their arguments, and the one that only reads images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from evo_attack.criteria import Criterion, LabelCrosses, chosen_criterion
from evo_attack.data.classes import Classes
from evo_attack.data.image_format import ImageFormat
from evo_attack.data.loading import PREDICTED, open_images
from evo_attack.data.sampling import Selection
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, listed
from evo_attack.methods.base import Method
from evo_attack.models.loading import load_model
from evo_attack.models.model import Model
from evo_attack.randomness import private_global_generators


def load_images(
    images: Any,
    model: Any = None,
    *,
    labels: Any = None,
    limit: int | None = None,
    first: int | None = None,
    seed: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """Read images into memory, at the model's size.

    Args:
        images: A file, a folder, a labels file, an .npz, a demo: name, an array or a dataset.
        model: Gives the size, and the class names that labels may use.
        labels: Class numbers or names, a labels file, or "predicted". None means those that
            the images come with.
        limit: Take a sample of so many, spread over the classes.
        first: Take the first so many instead.
        seed: Fixes the sample. An attack with the same seed takes the same images.

    Returns:
        uint8 (N, C, H, W) images, and int64 (N,) labels or None.

    Raises:
        InputError: If the images or labels cannot be read, or do not match.

    Example:
        >>> images, labels = ea.load_images("demo:mnist", first=4)
        >>> images.shape
        torch.Size([4, 1, 28, 28])
    """
    image_format, classes = ImageFormat(), Classes()
    if model is not None:
        model = load_model(model)
        image_format, classes = model.format, model.classes
    with private_global_generators(seed=0):
        source = open_images(images, labels, image_format, classes, Selection(limit, first, seed))
        return source.read(0, len(source))


def criterion_and_labels(
    criterion: Criterion | str | None, target: Any, labels: Any
) -> tuple[Criterion, Any]:
    """A multi-label model's labels go to its criterion, since an image has no one class."""
    chosen = chosen_criterion(criterion, target)
    if not isinstance(chosen, LabelCrosses):
        return chosen, labels
    if labels is not None and not (isinstance(labels, str) and labels == PREDICTED):
        chosen = replace(chosen, truth=labels)
    return chosen, PREDICTED


def wants_surrogate(surrogate: Any, passes: int | None, methods: Sequence[Method]) -> bool:
    """It raises, before anything is downloaded, if a surrogate or its dial would go unused."""
    if surrogate is None or (isinstance(surrogate, list | tuple) and not surrogate):
        if passes is not None:
            raise InputError("surrogate_passes needs a surrogate (surrogate= or --surrogate).")
        return False
    if not any(method.takes_surrogate for method in methods):
        raise InputError(
            "A surrogate serves the guided searches of Pixel, Linf, L2 and Patch. It would go "
            f"unused with {listed(methods)}."
        )
    return True


def require_truth_for_each(criterion: Criterion, source: ImageSource) -> None:
    truth = criterion.truth if isinstance(criterion, LabelCrosses) else None
    if truth is not None and len(truth) != source.total:
        raise InputError(f"There are {source.total} images, but {len(truth)} rows of labels.")


def open_source(images: Any, labels: Any, model: Model, selection: Selection) -> ImageSource:
    with private_global_generators(seed=0):
        return open_images(images, labels, model.format, model.classes, selection)
