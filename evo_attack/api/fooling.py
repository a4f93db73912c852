"""The verbs for fooling images."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from evo_attack.api.folders import presented, write_report
from evo_attack.errors import InputError, require_integer
from evo_attack.evolve.toolbox import Customise
from evo_attack.executors.progress import OnProgress
from evo_attack.fooling.encodings import Encoding
from evo_attack.models.loading import load_model
from evo_attack.models.model import Model
from evo_attack.results.fooling import Fooled
from evo_attack.settings import Access, EngineSettings, FoolingLimits
from evo_attack.storage.folder import run_folder
from evo_attack.tasks.check import noise
from evo_attack.tasks.class_learning import ClassLearner
from evo_attack.tasks.fool import chosen_classes, default_encoding, run_fooling
from evo_attack.tasks.fool_job import FoolingTask


def fool(
    model: Any,
    shape: Sequence[int] | None = None,
    encoding: Encoding | None = None,
    budget: int | None = None,
    seed: int = 0,
    *,
    confidence: float | None = None,
    generations: int | None = None,
    classes: Any = None,
    access: Access = "scores",
    max_queries: int | None = None,
    batch_size: int | None = None,
    device: Any = None,
    compile: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    out: str | Path | None = None,
    customise: Customise | None = None,
    progress: OnProgress | None = None,
) -> Fooled:
    """Evolve, for each class, a meaningless image that the model is sure of.

    The run stops at the first of its limits. With none, they are 40,000 queries and 0.9999.

    Args:
        model: What `load_model` takes or returns.
        shape: The images' (channels, height, width); by default the model's own.
        encoding: `Shapes()`, the default, for paintings; `Direct()` for noise; `CPPN()` for
            regular patterns; `GradientAscent()` as the white-box yardstick; or your own.
        budget: The most queries for the whole run.
        seed: Fixes the result on a given device.
        confidence: Stop once every class has this probability.
        generations: The most generations, the first random one included.
        classes: The classes to evolve, by number or name; by default all.
        access: What the search may see: "scores", "label", or such as "top5".
        max_queries: The most images that the whole run may send to the model.
        batch_size: The most images in one call to the model.
        device: By default CUDA, where there is one.
        compile: Run the model through `torch.compile`.
        workers: Run on so many local Dask processes.
        scheduler: Run on the Dask cluster at this address.
        out: A folder for the results. The same call resumes a run that was interrupted in it.
        customise: Called with the DEAP toolbox before the run, to swap its operators.
        progress: Called after each generation.

    Returns:
        A `Fooled`, with an image for each class.

    Raises:
        InputError: For bad input, or a folder that holds another run.
        ModelError: If the model fails while it is being asked.

    Example:
        >>> ea.fool("demo:mnist", classes=[3, 7], confidence=0.9).success.tolist()
        [True, True]
    """
    limits = FoolingLimits(budget, generations, confidence, max_queries, access)
    engine = EngineSettings(batch_size, device, compile, workers, scheduler)
    paths = {seed: out}
    return _fool(model, shape, encoding, classes, limits, engine, paths, customise, progress)[0]


def fool_many(
    model: Any,
    shape: Sequence[int] | None = None,
    encoding: Encoding | None = None,
    *,
    seeds: Sequence[int],
    classes: Any = None,
    out: str | Path | None = None,
    customise: Customise | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> list[Fooled]:
    """Independent `fool` runs, one per seed. They share their batches, or else the workers.

    Args:
        model: What `load_model` takes or returns.
        shape: The images' (channels, height, width); by default the model's own.
        encoding: `Shapes()`, the default, for paintings; `Direct()` for noise; `CPPN()` for
            regular patterns; `GradientAscent()` as the white-box yardstick; or your own.
        seeds: One for each run.
        classes: The classes to evolve, by number or name; by default all.
        out: A folder, which gets one for each run.
        customise: Called with the DEAP toolbox before the run, to swap its operators.
        progress: Called after each generation.
        options: The other options of `fool`. The runs share `max_queries` equally.

    Returns:
        A `Fooled` for each seed.

    Raises:
        InputError: For bad input, or a folder that holds another run.
        ModelError: If the model fails while it is being asked.

    Example:
        >>> len(ea.fool_many("demo:mnist", seeds=[0, 1], budget=100))
        2
    """
    if not seeds:
        raise InputError("seeds is empty.")
    given = [field.name for field in fields(FoolingLimits) if field.name in options]
    limits = FoolingLimits(**{name: options.pop(name) for name in given})
    engine = EngineSettings(**options)
    with run_folder(out, "seeds") as folder:
        paths = {seed: folder.path / f"seed-{seed}" if folder else None for seed in seeds}
        if folder:
            folder.begin(runs={"seeds": list(seeds)})
            folder.update(parts=[f"seed-{seed}" for seed in paths])
        results = _fool(model, shape, encoding, classes, limits, engine, paths, customise, progress)
    if folder:
        write_report(folder.path)
    return results


def _fool(
    model: Any,
    shape: Sequence[int] | None,
    encoding: Encoding | None,
    classes: Any,
    limits: FoolingLimits,
    engine: EngineSettings,
    paths: Mapping[int, str | Path | None],
    customise: Customise | None,
    progress: OnProgress | None,
) -> list[Fooled]:
    if not isinstance(encoding, Encoding | None):
        raise InputError(
            f"encoding must be an Encoding, such as Shapes() or CPPN(), not {encoding!r}."
        )
    for seed in paths:
        require_integer("seed", seed, least=0)
    with ExitStack() as stack:
        folders = {
            seed: stack.enter_context(run_folder(path, "fooling")) for seed, path in paths.items()
        }
        model = load_model(model, shape=shape)
        if model.shape is None:
            raise InputError("The model does not say its input size. Give shape, such as 3x32x32.")
        encoding, size = encoding or default_encoding(folders.values()), model.shape

        def fool_on(model: Model) -> list[Fooled]:
            chosen = chosen_classes(classes, model)
            task = FoolingTask(size, encoding, chosen, limits.with_defaults(), engine, customise)
            return run_fooling(model, task, folders, progress)

        learner = ClassLearner(
            model, lambda _: [(noise(size), None)], engine, limits.max_queries, classes,
            list(folders.values()),
        )  # fmt: skip
        results = learner.attempt(fool_on)
    return list(map(presented, results))
