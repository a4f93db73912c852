"""The public verbs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from evo_attack.criteria import Criterion, LabelCrosses, TargetClass, chosen_criterion
from evo_attack.data.arrays import held_in_memory
from evo_attack.data.classes import Classes
from evo_attack.data.datasets import DatasetSource
from evo_attack.data.image_format import ImageFormat
from evo_attack.data.loading import PREDICTED, open_images
from evo_attack.data.sampling import Selection
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, listed, require_integer
from evo_attack.evolve.toolbox import Customise
from evo_attack.executors import shared_workers
from evo_attack.executors.progress import OnProgress
from evo_attack.fooling.encodings import Encoding
from evo_attack.methods.base import Method
from evo_attack.methods.query_only import Pixel
from evo_attack.methods.suites import Entry, Suite, Threats
from evo_attack.methods.with_gradients import UniversalPatch
from evo_attack.models.loading import load_model
from evo_attack.models.model import Model
from evo_attack.models.surrogates import load_surrogates
from evo_attack.randomness import private_global_generators
from evo_attack.report.sheets import write_contact_sheet
from evo_attack.results.attack import Result
from evo_attack.results.check import Checked
from evo_attack.results.comparison import Comparison
from evo_attack.results.fooling import Fooled
from evo_attack.results.replay import Replayed
from evo_attack.results.training import Trained
from evo_attack.settings import Access, AttackSettings, EngineSettings, FoolingLimits
from evo_attack.storage.folder import RunFolder, run_folder
from evo_attack.storage.loading import read_result
from evo_attack.tasks.attack import AttackRun
from evo_attack.tasks.check import noise, run_check
from evo_attack.tasks.class_learning import ClassLearner, Subject
from evo_attack.tasks.compare import CompareRun
from evo_attack.tasks.defence import DefenceRun
from evo_attack.tasks.fool import chosen_classes, default_encoding, run_fooling
from evo_attack.tasks.fool_job import FoolingTask
from evo_attack.tasks.patch import PatchRun
from evo_attack.tasks.replay import run_replay
from evo_attack.tasks.starts import open_starts
from evo_attack.tasks.train import TrainingRun
from evo_attack.whitebox.training_settings import Training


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


def attack(
    model: Any,
    images: Any,
    labels: Any = None,
    method: Method | None = None,
    budget: int = 1000,
    seed: int = 0,
    *,
    target: Any = None,
    criterion: Criterion | str | None = None,
    mask: Any = None,
    starts: Any = None,
    surrogate: Any = None,
    surrogate_passes: int | None = None,
    confidence: float | None = None,
    access: Access = "scores",
    max_queries: int | None = None,
    limit: int | None = None,
    first: int | None = None,
    batch_size: int | None = None,
    unit_size: int | None = None,
    device: Any = None,
    compile: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    out: str | Path | None = None,
    customise: Customise | None = None,
    progress: OnProgress | None = None,
) -> Result:
    """Search for a change to each image that fools the model, within the method's threat.

    Args:
        model: What `load_model` takes or returns.
        images: What `load_images` takes. Paths and datasets are read a unit at a time.
        labels: Class numbers or names, a labels file, or "predicted". None means those that
            the images come with, or else the model's own predictions.
        method: The threat and its search; `Pixel()` by default.
        budget: The most queries per search, the clean and the confirming one included.
        seed: Fixes the result on a given device.
        target: The class to reach: one for all, one per image, "random", or "all" for one
            search per image and wrong class. None accepts any wrong class.
        criterion: What counts as fooled, in place of a wrong top class: `OutOfTopK(5)`,
            `LabelCrosses(...)` or a `Criterion` of your own.
        mask: Where the images may change: bool (H, W) or (N, H, W), a picture that is white
            there, or a box (left, top, right, bottom).
        starts: Images that already fool the model, for searches by labels to begin from: one
            per image, or any to choose from. With a target, by default the run's other images.
        surrogate: A model with gradients that the attacker has, a list of them, or "auto" for a
            public one. It proposes changes, and its passes are not queries.
        surrogate_passes: The passes through a surrogate that a query is worth. More save queries
            and cost time. By default 2, or 8 for a model behind a URL.
        confidence: Go on after the first flip, until the wrong class has this probability.
            An image that flips but falls short is still a success, with its best confidence.
        access: What the search may see: "scores", "label", or such as "top5".
        max_queries: The most images that the whole run may send to the model.
        limit: Take a sample of so many images, spread over the classes and fixed by `seed`.
        first: Take the first so many instead.
        batch_size: The most images in one call to the model.
        unit_size: How many images are read and attacked together.
        device: By default CUDA, where there is one.
        compile: Run the model through `torch.compile`.
        workers: Run the work units on so many local Dask processes.
        scheduler: Run them on the Dask cluster at this address.
        out: A folder for the results. The same call resumes a run that was interrupted in it.
        customise: Called with each unit's DEAP toolbox before it runs, to swap its operators.
        progress: Called after each generation.

    Returns:
        A `Result`, with a row for each search.

    Raises:
        InputError: For bad input, or a folder that holds another run.
        ModelError: If the model fails while it is being asked.

    Example:
        >>> result = ea.attack("demo:cifar10", "demo:cifar10", None, ea.Linf(0.1), 100, first=4)
        >>> result.success.tolist()
        [True, True, True, True]
    """
    if isinstance(labels, Method) and method is None:
        labels, method = None, labels
    method = Pixel() if method is None else method
    if not isinstance(method, Method):
        raise InputError(f"method must be a method such as Pixel(pixels=1), not {method!r}.")
    _wants_surrogate(surrogate, surrogate_passes, [method])
    criterion, labels = _criterion(criterion, target, labels)
    settings = AttackSettings(
        budget, seed, confidence, access, max_queries, unit_size, surrogate_passes
    )
    engine = EngineSettings(batch_size, device, compile, workers, scheduler)

    def attack_on(model: Model) -> Result:
        source = subject.source
        kind = PatchRun if isinstance(method, UniversalPatch) else AttackRun
        _require_truth_for_each(criterion, source)
        run = kind(
            model,
            source,
            method,
            criterion,
            mask,
            settings,
            engine,
            progress,
            open_starts(starts, model),
            load_surrogates(surrogate, source.shape),
        )
        if model.remote:
            run.announce()
        return run.run(folder, customise)

    with run_folder(out, "attack") as folder:
        open_for = partial(_open, images, labels, selection=Selection(limit, first, seed))
        wanted = criterion.target if isinstance(criterion, TargetClass) else None
        subject = Subject(load_model(model), open_for, engine, max_queries, wanted, [folder])
        result = subject.attempt(attack_on)
        if folder and not folder.finished:
            write_contact_sheet(folder)
    return _presented(result)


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
    return list(map(_presented, results))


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
        source = _open(images, labels, model, Selection(limit, first, seed))
        if not isinstance(source, DatasetSource):  # which may vary its images on every read
            source = held_in_memory(source)
        kind = DefenceRun if method.mode == "fooling" else TrainingRun
        run = kind(model, source, method, seed, None if device is None else str(device))
        trained = run.run(folder, progress)
    return _presented(trained)


def check(
    model: Any,
    images: Any = None,
    labels: Any = None,
    *,
    batch_size: int | None = None,
    device: Any = None,
    compile: bool = False,
) -> Checked:
    """Spend a few queries to see whether a model is set up right.

    Args:
        model: What `load_model` takes or returns.
        images: Labelled images show the accuracy, and why it is low if it is. Without any, the
            model is asked about noise.
        labels: Class numbers or names, a labels file, or "predicted". None means those that
            the images come with, or else the model's own predictions.
        batch_size: The most images in one call to the model.
        device: By default CUDA, where there is one.
        compile: Run the model through `torch.compile`.

    Returns:
        A `Checked`, whose `findings` are empty if all is well.

    Raises:
        InputError: For bad input.
        ModelError: If the model fails while it is being asked.

    Example:
        >>> ea.check("demo:mnist", "demo:mnist").findings
        []
    """
    open_for = None if images is None else partial(_open, images, labels, selection=Selection())
    return run_check(load_model(model), open_for, EngineSettings(batch_size, device, compile))


def compare(
    models: Any,
    images: Any,
    labels: Any = None,
    methods: Threats | Sequence[Method] | None = None,
    budget: int = 1000,
    seed: int = 0,
    *,
    target: Any = None,
    criterion: Criterion | str | None = None,
    mask: Any = None,
    starts: Any = None,
    surrogate: Any = None,
    surrogate_passes: int | None = None,
    confidence: float | None = None,
    access: Access = "scores",
    max_queries: int | None = None,
    limit: int | None = None,
    first: int | None = None,
    batch_size: int | None = None,
    unit_size: int | None = None,
    device: Any = None,
    compile: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    out: str | Path | None = None,
    progress: OnProgress | None = None,
) -> Comparison:
    """Run several methods on the same images.

    Args:
        models: One model, a list of them, or a mapping from names to models.
        images: What `load_images` takes. Paths and datasets are read a unit at a time.
        labels: Class numbers or names, a labels file, or "predicted". None means those that
            the images come with, or else the model's own predictions.
        methods: `Threats(...)`, for each threat with gradients, scores, labels and at random,
            and then a longer last search of the survivors; or a list of methods. Those that a
            model cannot support are skipped.
        budget: The most queries per search, the clean and the confirming one included.
        seed: Fixes the result on a given device.
        target: The class to reach: one for all, one per image, or "random".
        criterion: What counts as fooled, in place of a wrong top class: `OutOfTopK(5)`,
            `LabelCrosses(...)` or a `Criterion` of your own.
        mask: Where the images may change: bool (H, W) or (N, H, W), a picture that is white
            there, or a box (left, top, right, bottom).
        starts: Images that already fool the model, for searches by labels to begin from: one
            per image, or any to choose from. With a target, by default the run's other images.
        surrogate: A model with gradients that the attacker has, a list of them, or "auto" for a
            public one. It proposes changes, and its passes are not queries.
        surrogate_passes: The passes through a surrogate that a query is worth. More save queries
            and cost time. By default 2, or 8 for a model behind a URL.
        confidence: Go on after the first flip, until the wrong class has this probability.
            An image that flips but falls short is still a success, with its best confidence.
        access: What the search may see: "scores", "label", or such as "top5".
        max_queries: For the whole comparison.
        limit: Take a sample of so many images, spread over the classes and fixed by `seed`.
        first: Take the first so many instead.
        batch_size: The most images in one call to the model.
        unit_size: How many images are read and attacked together.
        device: By default CUDA, where there is one.
        compile: Run the model through `torch.compile`.
        workers: Run the work units on so many local Dask processes.
        scheduler: Run them on the Dask cluster at this address.
        out: A folder for the results. The same call resumes a run that was interrupted in it.
        progress: Called after each generation.

    Returns:
        A `Comparison`, with a trial for each model and method.

    Raises:
        InputError: For bad input, or a folder that holds another run. Also if no method can run.
        ModelError: If the model fails while it is being asked.

    Example:
        >>> methods = [ea.FGSM(0.1), ea.Linf(0.1)]
        >>> ea.compare("demo:mnist", "demo:mnist", None, methods, 50, first=4).table()["sees"]
        ['gradients', 'scores']
    """
    methods = Threats() if methods is None else methods
    settings = AttackSettings(
        budget, seed, confidence, access, max_queries, unit_size, surrogate_passes
    )
    if isinstance(methods, Threats):
        suite, given = methods.suite(budget), asdict(methods)
    elif isinstance(methods, Sequence) and methods and all(isinstance(m, Method) for m in methods):
        suite, given = Suite([Entry(method) for method in methods]), {}
    else:
        raise InputError(f"methods must be Threats(...) or a list of methods, not {methods!r}.")
    if _wants_surrogate(surrogate, surrogate_passes, [entry.method for entry in suite.entries]):
        suite = suite.with_surrogate()
    criterion, labels = _criterion(criterion, target, labels)
    engine = EngineSettings(batch_size, device, compile, workers, scheduler)
    with run_folder(out, "comparison") as folder, shared_workers(engine) as engine:
        if isinstance(models, Mapping):
            loaded = [replace(load_model(m), name=name) for name, m in models.items()]
        else:
            loaded = list(map(load_model, models if isinstance(models, list | tuple) else [models]))
        target = criterion.target if isinstance(criterion, TargetClass) else None
        open_for = partial(_open, images, labels, selection=Selection(limit, first, seed))
        subjects = list[Subject]()
        for place, model in enumerate(loaded):
            room = max_queries and max_queries - sum(own.model.learning_cost for own in subjects)
            subjects.append(Subject(model, open_for, engine, room, target, [folder], str(place)))
        _require_truth_for_each(criterion, subjects[0].source)
        given["target"] = target if isinstance(target, str | int) else None
        run = CompareRun(
            subjects, suite, criterion, mask, settings, engine, progress, starts, surrogate
        )
        comparison = run.run(folder, given)
    return _presented(comparison)


def load_result(run: str | Path) -> Any:
    """Open a finished run folder, with no need of its model or its images.

    A user's own method or encoding comes back as a stand-in with its name and settings. A training
    run's `model` is loaded from its .pt2, so open only those that you trust. It is None if the run
    could not export one.

    Args:
        run: The folder that `out=` or `--out` named.

    Returns:
        The `Result`, `Fooled`, `Trained` or `Comparison` that wrote it, or a list of them for a
        folder of several runs.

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


def _criterion(
    criterion: Criterion | str | None, target: Any, labels: Any
) -> tuple[Criterion, Any]:
    """A multi-label model's labels go to its criterion, since an image has no one class."""
    chosen = chosen_criterion(criterion, target)
    if not isinstance(chosen, LabelCrosses):
        return chosen, labels
    if labels is not None and not (isinstance(labels, str) and labels == PREDICTED):
        chosen = replace(chosen, truth=labels)
    return chosen, PREDICTED


def _wants_surrogate(surrogate: Any, passes: int | None, methods: Sequence[Method]) -> bool:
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


def _require_truth_for_each(criterion: Criterion, source: ImageSource) -> None:
    truth = criterion.truth if isinstance(criterion, LabelCrosses) else None
    if truth is not None and len(truth) != source.total:
        raise InputError(f"There are {source.total} images, but {len(truth)} rows of labels.")


def _presented[Shown: (Result, Fooled, Trained, Comparison)](result: Shown) -> Shown:
    if result.folder:
        write_report(result.folder)
    return result


def _open(images: Any, labels: Any, model: Model, selection: Selection) -> ImageSource:
    with private_global_generators(seed=0):
        return open_images(images, labels, model.format, model.classes, selection)
