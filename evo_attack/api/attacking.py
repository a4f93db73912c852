"""The verbs that run one method."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from evo_attack.api.folders import presented, write_report
from evo_attack.api.inputs import (
    criterion_and_labels,
    open_source,
    require_truth_for_each,
    wants_surrogate,
)
from evo_attack.criteria import Criterion, TargetClass
from evo_attack.errors import InputError, require_integer
from evo_attack.evolve.toolbox import Customise
from evo_attack.executors import shared_workers
from evo_attack.executors.progress import OnProgress, Progress
from evo_attack.methods.base import Method
from evo_attack.methods.query_only import Pixel
from evo_attack.methods.with_gradients import UniversalPatch
from evo_attack.models.loading import load_model
from evo_attack.models.model import Model
from evo_attack.models.surrogates import load_surrogates
from evo_attack.report.sheets import write_contact_sheet
from evo_attack.results.attack import Result
from evo_attack.settings import Access, AttackSettings, EngineSettings
from evo_attack.storage.folder import RunFolder, run_folder
from evo_attack.storage.top_up import selection_in
from evo_attack.tasks.attack import AttackRun
from evo_attack.tasks.class_learning import Subject
from evo_attack.tasks.patch import PatchRun
from evo_attack.tasks.starts import open_starts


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
        out: A folder for the results. The same call resumes a run that was interrupted in it, and
            one with a higher budget, max_queries, limit or first tops it up.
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
    settings = AttackSettings(
        budget, seed, confidence, access, max_queries, unit_size, surrogate_passes
    )
    engine = EngineSettings(batch_size, device, compile, workers, scheduler)
    with run_folder(out, "attack") as folder:
        (result,) = _attack(
            model, images, labels, method, settings, engine, {seed: folder}, target=target,
            criterion=criterion, mask=mask, starts=starts, surrogate=surrogate, limit=limit,
            first=first, customise=customise, progress=progress,
        )  # fmt: skip
    return presented(result)


def attack_many(
    model: Any,
    images: Any,
    labels: Any = None,
    method: Method | None = None,
    budget: int = 1000,
    *,
    seeds: Sequence[int],
    out: str | Path | None = None,
    **options: Any,
) -> list[Result]:
    """Independent `attack` runs, one per seed, on the images that the first seed samples.

    Args:
        model: What `load_model` takes or returns.
        images: What `load_images` takes.
        labels: As for `attack`.
        method: The threat and its search; `Pixel()` by default.
        budget: The most queries per search, in each run.
        seeds: One for each run.
        out: A folder, which gets one for each run, and a report of their spread.
        options: The other options of `attack`. The runs share `max_queries` equally.

    Returns:
        A `Result` for each seed.

    Raises:
        InputError: For bad input, or a folder that holds another run.
        ModelError: If the model fails while it is being asked.

    Example:
        >>> len(ea.attack_many("demo:mnist", "demo:mnist", budget=20, limit=4, seeds=[0, 1]))
        2
    """
    for seed in seeds:
        require_integer("seed", seed, least=0)
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("seeds must have at least one seed, and none twice.")
    own, shared = (
        {field.name: options.pop(field.name) for field in fields(kind) if field.name in options}
        for kind in (AttackSettings, EngineSettings)
    )
    settings = AttackSettings(budget, seeds[0], **own)
    if settings.max_queries is not None:
        require_integer("max_queries", settings.max_queries, least=len(seeds))
    parts = {seed: f"seed-{seed}" for seed in seeds}
    with run_folder(out, "seeds") as folder, ExitStack() as stack:
        if folder:
            limits = {"budget": budget, "max_queries": settings.max_queries}
            limits |= {name: options.get(name) for name in ("limit", "first")}
            folder.begin(tuple(limits), runs={"seeds": list(seeds), **limits})
            folder.update(parts=list(parts.values()))
        folders = {
            seed: stack.enter_context(run_folder(folder.path / part, "attack", folder))
            if folder
            else None
            for seed, part in parts.items()
        }
        engine = stack.enter_context(shared_workers(EngineSettings(**shared)))
        results = _attack(model, images, labels, method, settings, engine, folders, **options)
    if folder:
        write_report(folder.path)
    return results


def _attack(
    model: Any,
    images: Any,
    labels: Any,
    method: Method | None,
    settings: AttackSettings,
    engine: EngineSettings,
    folders: Mapping[int, RunFolder | None],
    *,
    target: Any = None,
    criterion: Criterion | str | None = None,
    mask: Any = None,
    starts: Any = None,
    surrogate: Any = None,
    limit: int | None = None,
    first: int | None = None,
    customise: Customise | None = None,
    progress: OnProgress | None = None,
) -> list[Result]:
    """One run for each seed in `folders`. The seed of the `settings` chooses the images."""
    if isinstance(labels, Method) and method is None:
        labels, method = None, labels
    chosen = Pixel() if method is None else method
    if not isinstance(chosen, Method):
        raise InputError(f"method must be a method such as Pixel(pixels=1), not {method!r}.")
    wants_surrogate(surrogate, settings.surrogate_passes, [chosen])
    goal, labels = criterion_and_labels(criterion, target, labels)
    cap, results = settings.max_queries, list[Result]()
    own_settings = replace(settings, max_queries=cap and cap // len(folders))
    surrogates_for = cache(partial(load_surrogates, surrogate))

    def report(now: Progress) -> None:
        if progress:
            progress(replace(now, fraction=(len(results) + now.fraction) / len(folders)))

    def attack_on(seed: int, model: Model) -> Result:
        source = subject.source
        kind = PatchRun if isinstance(chosen, UniversalPatch) else AttackRun
        require_truth_for_each(goal, source)
        run = kind(
            model, source, chosen, goal, mask, replace(own_settings, seed=seed), engine,
            report if progress else None, open_starts(starts, model), surrogates_for(source.shape),
        )  # fmt: skip
        run.paid_for_learning = bool(results)
        if model.remote and not results:
            run.announce(len(folders))
        return run.run(folders[seed], customise)

    home = folders[settings.seed]
    selection = selection_in(home, limit, first, settings.seed)
    wanted = goal.target if isinstance(goal, TargetClass) else None
    open_for = partial(open_source, images, labels, selection=selection)
    subject = Subject(load_model(model), open_for, engine, own_settings.max_queries, wanted, [home])
    for seed, folder in folders.items():
        results.append(subject.attempt(partial(attack_on, seed)))
        if folder and not folder.finished:
            write_contact_sheet(folder)
    return results
