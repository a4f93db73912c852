"""From what `surrogate=` names to models: those that the attacker has, and may differentiate."""

import logging
from typing import Any

from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError, NoHead
from evo_attack.models.hubs import load_hugging_face_backbone
from evo_attack.models.loading import load_model
from evo_attack.models.model import Model

AUTO = "auto"
FOR_PHOTOS = "timm:mobilenetv3_large_100.ra_in1k"
LARGEST_SMALL_SIDE = 64


def load_surrogates(given: Any, shape: Shape) -> list[Model]:
    """`given` is None, a MODEL, "auto" or a list of those. `shape` is that of the images."""
    if given is None:
        return []
    return [_load(one, shape) for one in (given if isinstance(given, list | tuple) else [given])]


def _fitting(shape: Shape) -> str:
    if max(shape[1:]) > LARGEST_SMALL_SIDE:
        spec, source = FOR_PHOTOS, "a 22 MB download from Hugging Face, unless it is in the cache"
    else:
        spec, source = "demo:mnist" if shape[0] == 1 else "demo:cifar10", "part of this package"
    # As a warning, since Python shows nothing less unless logging has been set up.
    logging.getLogger("evo_attack").warning("The surrogate is %s: %s.", spec, source)
    return spec


def _load(given: Any, shape: Shape) -> Model:
    if isinstance(given, str) and "://" in given:
        raise _without_gradients("A model behind a URL")
    try:
        model = load_model(_fitting(shape) if isinstance(given, str) and given == AUTO else given)
    except NoHead as error:
        if not str(given).startswith("hf:"):
            raise InputError(f"{error} As a surrogate, name it directly as hf:NAME.") from error
        model = load_hugging_face_backbone(given)
    if not model.differentiable:
        raise _without_gradients(model.name)
    return model


def _without_gradients(name: str) -> InputError:
    return InputError(f"{name} cannot be a surrogate: it gives no gradients. Use a torch model.")
