"""The verbs that work on a finished run."""

from pathlib import Path
from typing import Any

from evo_attack.errors import InputError
from evo_attack.models.loading import load_model
from evo_attack.results.attack import Result
from evo_attack.results.audit import Audit
from evo_attack.results.comparison import Comparison
from evo_attack.results.fooling import Fooled
from evo_attack.results.replay import Replayed
from evo_attack.results.training import Trained
from evo_attack.settings import EngineSettings
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.loading import read_result
from evo_attack.tasks.replay import run_replay


def load_result(run: str | Path) -> Any:
    """Open a finished run folder, with no need of its model or its images.

    A user's own method or encoding comes back as a stand-in with its name and settings. A training
    run's `model` is loaded from its .pt2, so open only those that you trust. It is None if the run
    could not export one.

    Args:
        run: The folder that `out=` or `--out` named.

    Returns:
        The `Result`, `Fooled`, `Trained`, `Comparison` or `Audit` that wrote it, or a list of them
        for a folder of several runs.

    Raises:
        InputError: If it is no run folder, has not finished, or has been damaged.

    Example:
        >>> _ = ea.attack("demo:mnist", "demo:mnist", budget=20, first=4, out="runs/small")
        >>> ea.load_result("runs/small").table()["index"]
        [0, 1, 2, 3]
    """
    return read_result(RunFolder(run))


def write_report(run: str | Path) -> Path:
    """Write a finished run folder's report.html again.

    Args:
        run: The folder that `out=` or `--out` named.

    Returns:
        The path of the page.

    Raises:
        InputError: If it is no run folder, or has not finished.

    Example:
        >>> _ = ea.fool("demo:mnist", budget=100, out="runs/digits")
        >>> ea.write_report("runs/digits").name
        'report.html'
    """
    from evo_attack.report import page  # matplotlib is slow to import

    return page.write_report(RunFolder(run))


def replay(
    run: Result | Fooled | str | Path,
    model: Any,
    *,
    jpeg: int | None = None,
    batch_size: int | None = None,
    device: Any = None,
    compile: bool = False,
) -> Replayed:
    """Try the images that fooled one model on another.

    Args:
        run: A run folder, or the result of a run that wrote one.
        model: The second model. The images are brought to its size.
        jpeg: First compress each image as a JPEG of this quality, from 1 to 100.
        batch_size: The most images in one call to the model.
        device: By default CUDA, where there is one.
        compile: Run the model through `torch.compile`.

    Returns:
        A `Replayed`, with a row for each saved image.

    Raises:
        InputError: If the run saved no images, had a criterion, or has other classes.
        ModelError: If the model fails while it is being asked.

    Example:
        >>> fooled = ea.fool("demo:mnist", classes=[3], confidence=0.9, out="runs/three")
        >>> ea.replay(fooled, "demo:mnist").success.tolist()
        [True]
    """
    path = run.folder if isinstance(run, Result | Fooled) else run
    if path is None:
        raise InputError("Only saved images can be replayed: run with out=.")
    folder = RunFolder(path)
    folder.record()
    return run_replay(folder, load_model(model), jpeg, EngineSettings(batch_size, device, compile))


def presented[Shown: (Result, Fooled, Trained, Comparison, Audit)](result: Shown) -> Shown:
    if result.folder:
        write_report(result.folder)
    return result
