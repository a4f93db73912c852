"""The verbs that judge a model as a whole."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from evo_attack.api.folders import load_result, presented
from evo_attack.api.inputs import (
    criterion_and_labels,
    open_source,
    require_truth_for_each,
    wants_surrogate,
)
from evo_attack.criteria import Criterion, TargetClass
from evo_attack.data.sampling import Selection
from evo_attack.errors import InputError, listed
from evo_attack.executors import shared_workers
from evo_attack.executors.progress import OnProgress
from evo_attack.methods.base import Method
from evo_attack.methods.suites import Entry, Suite, Threats
from evo_attack.models.loading import load_model
from evo_attack.results.attack import Result
from evo_attack.results.audit import Audit
from evo_attack.results.before_after import BeforeAfter
from evo_attack.results.check import Checked
from evo_attack.results.comparison import Comparison
from evo_attack.results.outcomes import Judged, of_attacks, of_audit, of_trials
from evo_attack.settings import Access, AttackSettings, EngineSettings
from evo_attack.storage.folder import RunFolder, run_folder
from evo_attack.storage.top_up import selection_in
from evo_attack.tasks.audit import AuditRun
from evo_attack.tasks.audit_effort import Effort
from evo_attack.tasks.check import run_check
from evo_attack.tasks.class_learning import Subject
from evo_attack.tasks.compare import CompareRun


def audit(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    minutes: float | None = None,
    max_queries: int | None = None,
    surrogate: Any = "auto",
    seed: int = 0,
    limit: int | None = None,
    first: int | None = None,
    batch_size: int | None = None,
    device: Any = None,
    compile: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    out: str | Path | None = None,
    progress: OnProgress | None = None,
) -> Audit:
    """Judge how easy a model is to fool, with no threat or bound to choose.

    It checks the set-up, finds the least change that fools each of a sample of the images under
    each threat, searches the survivors at the usual bounds, and makes a few fooling images.

    Args:
        model: What `load_model` takes or returns.
        images: What `load_images` takes.
        labels: Class numbers or names, a labels file, or "predicted". None means those that
            the images come with, or else the model's own predictions.
        minutes: About how long it may take. The result then depends on the clock.
        max_queries: The most images that it may send. By default 20,000 to a server, and to a
            local model as many as take a few minutes.
        surrogate: By default a public one, for a model that gives no gradients. None uses none,
            and a model or a list of them is used in any case.
        seed: Fixes the sample, and without `minutes` the result on a given device.
        limit: The size of the sample. By default it follows from the queries.
        first: Take the first so many images instead.
        batch_size: The most images in one call to the model.
        device: By default CUDA, where there is one.
        compile: Run the model through `torch.compile`.
        workers: Run the work units on so many local Dask processes.
        scheduler: Run them on the Dask cluster at this address.
        out: A folder for the results. The same call resumes it, and a larger dial tops it up.
        progress: Called after each generation.

    Returns:
        An `Audit`, with its `verdict` and each image's `least` changes.

    Raises:
        InputError: For bad input, or a folder that holds another run.
        ModelError: If the model fails while it is being asked.

    Example:
        >>> ea.audit("demo:cifar10", "demo:cifar10", max_queries=1000).verdict
        'demo:cifar10 is easy to fool.'
    """
    effort, selection = Effort(minutes, max_queries), Selection(limit, first, seed)
    engine = EngineSettings(batch_size, device, compile, workers, scheduler)
    with run_folder(out, "audit") as folder, shared_workers(engine) as engine:
        open_for = partial(open_source, images, labels)
        run = AuditRun(
            load_model(model), open_for, selection, effort, surrogate, engine, progress, folder
        )
        result = run.run()
    return presented(result)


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
    open_for = (
        None if images is None else partial(open_source, images, labels, selection=Selection())
    )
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
        out: A folder for the results. The same call resumes a run that was interrupted in it, and
            one with a higher budget, max_queries, limit or first tops it up.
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
    if wants_surrogate(surrogate, surrogate_passes, [entry.method for entry in suite.entries]):
        suite = suite.with_surrogate()
    criterion, labels = criterion_and_labels(criterion, target, labels)
    engine = EngineSettings(batch_size, device, compile, workers, scheduler)
    with run_folder(out, "comparison") as folder, shared_workers(engine) as engine:
        if isinstance(models, Mapping):
            loaded = [replace(load_model(m), name=name) for name, m in models.items()]
        else:
            loaded = list(map(load_model, models if isinstance(models, list | tuple) else [models]))
        target = criterion.target if isinstance(criterion, TargetClass) else None
        open_for = partial(
            open_source, images, labels, selection=selection_in(folder, limit, first, seed)
        )
        subjects = list[Subject]()
        for place, model in enumerate(loaded):
            room = max_queries and max_queries - sum(own.model.learning_cost for own in subjects)
            subjects.append(Subject(model, open_for, engine, room, target, [folder], str(place)))
        require_truth_for_each(criterion, subjects[0].source)
        given["target"] = target if isinstance(target, str | int) else None
        run = CompareRun(
            subjects, suite, criterion, mask, settings, engine, progress, folder, starts, surrogate
        )
        comparison = run.run(given)
    return presented(comparison)


def before_and_after(before: Any, after: Any) -> BeforeAfter:
    """Set two runs on the same images side by side, with paired intervals.

    Args:
        before: An attack, a list of one attack's seeds, a comparison or an audit: its result, or
            its folder. Of several models, each is set beside its namesake.
        after: The same, of the later model or models.

    Returns:
        A `BeforeAfter`, whose `reading` is "worse" only if some threat shows that clearly.

    Raises:
        InputError: If the runs differ in their images or their goal, or share no threat.

    Example:
        >>> run = ea.attack("demo:mnist", "demo:mnist", ea.FGSM(0.1), limit=10)
        >>> ea.before_and_after(run, run).reading
        'no clear change'
    """
    earlier, later = judged_models(before), judged_models(after)
    by_name = {own.model: own for own in earlier}
    pairs = [
        (match, own)
        for own in later
        if (match := earlier[0] if len(earlier) == 1 else by_name.get(own.model))
    ]
    if not pairs:
        raise InputError(
            f"The earlier run has several models ({listed(list(by_name))}), and the later one "
            "has none of those. Give a run of one model."
        )
    for first, second in pairs:
        _require_same_pixels(first.run.folder, second.run.folder)
    return BeforeAfter.of(pairs)


def judged_models(run: Any) -> list[Judged]:
    result = load_result(run) if isinstance(run, str | Path) else run
    if isinstance(result, Audit):
        return [of_audit(result)]
    if isinstance(result, Comparison):
        return of_trials(result.trials)
    results = result if isinstance(result, list | tuple) else [result]
    if not results or not all(isinstance(own, Result) for own in results):
        raise InputError(f"{run!s:.200} is no attack, comparison or audit.")
    folder = results[0].folder
    return [
        of_attacks(RunFolder(folder).record()["model"]["name"] if folder else "the model", results)
    ]


def _require_same_pixels(*folders: Path | None) -> None:
    """Where both runs saved a checksum of images of one size."""
    if None in folders:
        return
    first, second = (RunFolder(path or "").record()["identity"]["images"] for path in folders)
    keys = ("pixels checksum", "count", "shape")
    checksums, *others = ([own.get(key) for own in (first, second)] for key in keys)
    if all(one == other for one, other in others) and checksums[0] != checksums[1]:
        raise InputError("The two runs are of different images: their pixels differ.")
