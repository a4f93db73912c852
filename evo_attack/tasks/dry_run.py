"""The most that a run could send, worked out without asking the model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from evo_attack.data.image_format import Shape
from evo_attack.data.loading import PREDICTED, open_images
from evo_attack.data.sampling import Selection
from evo_attack.data.source import ImageSource
from evo_attack.data.targets import Targets
from evo_attack.errors import InputError, UnlistedClasses
from evo_attack.fooling.encodings import Encoding
from evo_attack.methods.base import Method
from evo_attack.methods.with_gradients import UniversalPatch
from evo_attack.models.devices import batch_size_for, choose_device
from evo_attack.models.model import Model
from evo_attack.settings import AttackSettings, EngineSettings, FoolingLimits
from evo_attack.storage.attack_store import sent_so_far
from evo_attack.storage.folder import RunFolder
from evo_attack.tasks.check import NOISE_IMAGES
from evo_attack.tasks.fool import most_queries
from evo_attack.tasks.patch import CURVE_AREAS
from evo_attack.tasks.starts import MOST_IMAGES, open_starts
from evo_attack.tasks.unit_queue import unit_sizes

CALLS_PER_QUERY = 4
"""A generation may have one child, and a confirmation; a search by labels may follow another."""
Cost = dict[str, Any]


def images_of(model: Model, images: Any, labels: Any, selection: Selection) -> ImageSource:
    """Labels by name would call for a query, if the model's classes are not listed."""
    with suppress(UnlistedClasses):
        return open_images(images, labels, model.format, model.classes, selection)
    return open_images(images, PREDICTED, model.format, model.classes, selection)


def attacks_cost(
    model: Model,
    source: ImageSource,
    searches: Sequence[tuple[Method, int]],
    settings: AttackSettings,
    engine: EngineSettings,
    target: Any,
    starts: Any,
) -> Cost:
    """`searches` are the methods that each image may get, with their budgets."""
    if target == "all" and not model.class_names:
        raise InputError(
            "With --target all the cost depends on the number of classes, which only a query "
            "would show. Give it with --class-names."
        )
    device = choose_device(engine.device, model.network)
    per_image = Targets("all" if target == "all" else None).per_image_searches(model.classes.count)
    given = open_starts(starts, model)
    # Unlisted classes cost a query per image before any search, and one for each success.
    unlisted = len(source) * (model.remote and not model.class_names)
    queries = calls = 2 * unlisted
    for method, budget in searches:
        method.check(source.shape)
        if method.needs_gradients and not model.differentiable:
            continue
        unit_size, together = unit_sizes(
            method, source.shape, device, per_image, settings.unit_size
        )
        units = math.ceil(len(source) / unit_size)
        groups = units * math.ceil(min(unit_size, len(source)) * per_image / together)
        candidates = len(given) if given else (len(source) - 1) * (target is not None and units > 1)
        overhead = unlisted * per_image + units * min(candidates, MOST_IMAGES + unit_size)
        if isinstance(method, UniversalPatch):
            overhead += method.steps * method.images_per_step + len(source) * len(CURVE_AREAS)
        queries += len(source) * per_image * budget + overhead
        calls += groups * CALLS_PER_QUERY * budget + overhead
    return cost_of(model, source.shape, engine, queries, calls, settings.max_queries)


def fooling_cost(
    model: Model, encoding: Encoding, limits: FoolingLimits, engine: EngineSettings
) -> Cost:
    if model.shape is None:
        raise InputError("The model does not say its input size. Give shape, such as 3x32x32.")
    limits = limits.with_defaults()
    queries = most_queries(encoding, limits)
    calls = CALLS_PER_QUERY * (limits.generations or queries)
    queries += NOISE_IMAGES * 2 * (model.remote and not model.class_names)
    return cost_of(model, model.shape, engine, queries, calls, limits.max_queries)


def cost_of(
    model: Model, shape: Shape, engine: EngineSettings, queries: int, calls: int, cap: int | None
) -> Cost:
    """Each of the `calls` may leave one batch part empty, which a model of fixed batches pads."""
    batch = batch_size_for(model, shape, choose_device(engine.device, model.network), engine)
    requests = min(queries, queries // batch + calls)
    queries += requests * (model.batch_limits[0] - 1)
    queries = min(queries, cap or queries)
    return {"model": model.name, "queries": queries, "requests": min(requests, queries)}


def already_sent(out: Path | None) -> int:
    """By the run in this folder, and by its parts."""
    folders = [RunFolder(path.parent) for path in out.glob("**/run.json")] if out else []
    checks = (own.record().get("plan", {}).get("check", {}).get("queries", 0) for own in folders)
    return sum(map(sent_so_far, folders)) + sum(checks)
