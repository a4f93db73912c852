"""The verb that defends."""

from pathlib import Path
from typing import Any

from evo_attack.api.folders import presented
from evo_attack.api.inputs import open_source
from evo_attack.data.arrays import held_in_memory
from evo_attack.data.datasets import DatasetSource
from evo_attack.data.sampling import Selection
from evo_attack.errors import InputError, require_integer
from evo_attack.executors.progress import OnProgress
from evo_attack.models.loading import load_model
from evo_attack.results.training import Trained
from evo_attack.storage.folder import run_folder
from evo_attack.tasks.defence import DefenceRun
from evo_attack.tasks.train import TrainingRun
from evo_attack.whitebox.training_settings import Training


def train(
    model: Any,
    images: Any,
    labels: Any = None,
    method: Training | None = None,
    seed: int = 0,
    *,
    limit: int | None = None,
    first: int | None = None,
    device: Any = None,
    out: str | Path | None = None,
    progress: OnProgress | None = None,
) -> Trained:
    """Train a copy of a torch module against attacks or fooling images, and keep its best epoch.

    Args:
        model: What `load_model` takes or returns.
        images: What `load_images` takes, or a DataLoader.
        labels: Class numbers or names, or a labels file. None means those of the images.
        method: `Training()` by default: min-max at 8/255.
        seed: Fixes the result on a given device.
        limit: Take a sample of so many images, spread over the classes and fixed by `seed`.
        first: Take the first so many instead.
        device: By default CUDA, where there is one.
        out: The run folder, which is then a model spec. The same call resumes an interrupted run.
        progress: Called after each generation.

    Returns:
        A `Trained`, with the new model and each epoch's accuracies.

    Raises:
        InputError: For bad input, or a folder that holds another run.
        ModelError: If the model fails, or the loss becomes NaN.

    Example:
        >>> method = ea.Training("fast", epochs=1, final_images=2)
        >>> ea.train("demo:mnist", "demo:mnist", method=method).best_epoch
        1
    """
    if isinstance(labels, Training) and method is None:
        labels, method = None, labels
    method = Training() if method is None else method
    if not isinstance(method, Training):
        raise InputError(f"method must be such as Training(mode='fast'), not {method!r}.")
    require_integer("seed", seed, least=0)
    with run_folder(out, "training") as folder:
        model = load_model(model)
        source = open_source(images, labels, model, Selection(limit, first, seed))
        if not isinstance(source, DatasetSource):  # which may vary its images on every read
            source = held_in_memory(source)
        kind = DefenceRun if method.mode == "fooling" else TrainingRun
        run = kind(model, source, method, seed, None if device is None else str(device))
        trained = run.run(folder, progress)
    return presented(trained)
