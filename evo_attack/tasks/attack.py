"""A whole attack: its images cut into work units, and their results gathered."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from evo_attack.criteria import Criterion, TargetClass, TopClass, WrongClass
from evo_attack.data.classes import Classes, require_known
from evo_attack.data.image_format import Shape, check_size
from evo_attack.data.masks import Mask
from evo_attack.data.pictures import save_png
from evo_attack.data.source import ImageSource
from evo_attack.data.targets import Targets
from evo_attack.errors import InputError, NoGradients, Unsupported, warn
from evo_attack.evolve.search import Search
from evo_attack.evolve.toolbox import Customise
from evo_attack.executors import open_executor
from evo_attack.executors.jobs import Executor
from evo_attack.executors.progress import OnProgress, Progress, announce
from evo_attack.methods.base import Method
from evo_attack.models.model import Model
from evo_attack.models.session import batch_size_for
from evo_attack.oracle.counting import UNLIMITED
from evo_attack.oracle.statistics import LEARNING, QueryStats, Recorder
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results import notes, verdicts
from evo_attack.results.attack import Detail, Result, Rows, TrainedPatch
from evo_attack.results.base import Note
from evo_attack.settings import AttackSettings, EngineSettings
from evo_attack.storage.attack_store import AttackStore, FinishedUnit
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.identity import (
    checksum,
    code_identity,
    customise_identity,
    images_identity,
    model_identity,
    own_code_identity,
    surrogate_identity,
    twins_among,
)
from evo_attack.storage.journal import recorder_for, sent_by_unfinished_jobs
from evo_attack.storage.probes import check_same_model
from evo_attack.tasks.attack_unit import Unit
from evo_attack.tasks.starts import NO_STARTS, Starts, UnitStarts
from evo_attack.threats import PatchThreat, PixelThreat

SURROGATE_PASSES = {False: 2, True: 8}
"""By whether the model is behind a URL, where a query is worth more local work."""


def searches_that_fit(shape: Shape, device: torch.device) -> int:
    """A search keeps some 200 bytes per pixel, so these take 0.2 GB on a CPU and 2 on a GPU."""
    pixels, most = (2**20, 1024) if device.type == "cpu" else (2**23, 4096)
    return min(max(pixels // (shape[1] * shape[2]), 1), most)


class _UnderWay(NamedTuple):
    unit: Unit
    wait: Callable[[], FinishedUnit]
    recorder: Recorder


class AttackRun:
    """Checks on creation all that can be checked without asking the model.

    Attributes:
        shares_max_queries: Whether that is only what a larger run has left, and so may change.
        paid_for_learning: Whether another part of such a run has counted `model.learning_cost`.
    """

    shares_max_queries = paid_for_learning = False

    def __init__(
        self,
        model: Model,
        source: ImageSource,
        method: Method,
        criterion: Criterion,
        mask: Any,
        settings: AttackSettings,
        engine: EngineSettings,
        progress: OnProgress | None,
        starts: ImageSource | None = None,
        surrogates: Sequence[Model] = (),
    ) -> None:
        check_size(source.shape)
        method.check(source.shape)
        if method.shrink and settings.confidence is not None:
            raise InputError("A search can go on for confidence or to shrink, but not for both.")
        if method.needs_gradients and not model.differentiable:
            raise method.lacks_gradients(f"{model.name} gives none")
        if method.needs_gradients and settings.access != "scores":
            raise method.lacks_gradients(f"access={settings.access!r} hides them")
        if model.jpeg and (
            mask is not None or isinstance(method.threat, PixelThreat | PatchThreat)
        ):
            raise Unsupported(
                "JPEG changes pixels all over an image, so no file can keep to "
                f"{method.threat if mask is None else 'a mask'}. Use Linf or L2, with no mask."
            )
        if surrogates and settings.surrogate_passes is None:
            settings = replace(settings, surrogate_passes=SURROGATE_PASSES[model.remote])
        self.model, self.source, self.method, self.surrogates = model, source, method, surrogates
        self.settings, self.engine, self.progress = settings, engine, progress
        if settings.confidence is not None and not isinstance(criterion, TopClass):
            raise InputError(
                f"confidence is that of a wrong class, so it cannot go with another "
                f"criterion ({criterion})."
            )
        self.criterion = criterion.for_run(model.classes, settings.access)
        self.mask = None if mask is None else Mask.given(mask, source, model.format)
        self.masks = self.mask.allowed if self.mask else None
        target = criterion.target if isinstance(criterion, TargetClass) else None
        self.targets = Targets.given(target, source, model.classes)
        self.starts = Starts.of(starts, source)
        if model.class_names and criterion.reads_classes:
            require_known(source.labels, len(model.class_names), "The labels")
            require_known(self.targets.per_image, len(model.class_names), "The targets")
        if model.untrained:
            warn(next(notes.about_model(model, {})))
        self.store = AttackStore(source, model, None)
        self._under_way: deque[_UnderWay] = deque()

    @property
    def sent(self) -> int:
        return self.store.stats.sent + sum(unit.recorder.sent for unit in self._under_way)

    @property
    def needs_python(self) -> bool:
        """Whether it was given something that no command can name."""
        criterion = self.criterion
        named = isinstance(criterion, WrongClass | TargetClass) and criterion.built_in
        return (
            not (self.method.built_in and (named or (criterion.built_in and criterion.option)))
            or (self.mask is not None and self.mask.option is None)
            or (self.starts.given and self.starts.source.origin is None)
            or any(own.options or own.name != own.spec for own in self.surrogates)
            or isinstance(self.targets.describe(), list)
        )

    def conditions_identity(self) -> dict[str, Any]:
        criterion, mask = self.criterion, self.mask
        usual = isinstance(criterion, TopClass) and criterion.built_in
        pixels = mask.distinct if mask else None
        return {
            "criterion": None if usual else criterion.describe(),
            "mask": None if pixels is None else f"checksum {checksum(pixels)}",
            "starts": images_identity(self.starts.source) if self.starts.given else None,
            "surrogate": [surrogate_identity(own) for own in self.surrogates],
            **own_code_identity(self.method, self.method.threat, criterion),
        }

    def announce(self) -> None:
        others = self.targets.per_image_searches(len(self.model.class_names))
        worst = len(self.source) * self.settings.budget * abs(others)
        announce(self.model, self.settings.max_queries, worst, per_class=others < 0)

    @torch.inference_mode(False)
    def run(self, folder: RunFolder | None, customise: Customise | None) -> Result:
        began = time.perf_counter()
        with open_executor(self.model, self.engine, self.surrogates) as executor:
            self.unit_size, self.group_size = self._sizes(executor.device)
            used = self._begin(folder, executor.device, customise)
            self.choose_images()
            store = self.store = AttackStore(self.source, self.model, folder)
            units = math.ceil(len(self.source) / self.unit_size)
            store.load(units, self.method, self.settings.budget)
            learning = 0 if self.paid_for_learning else self.model.learning_cost
            store.stats = store.stats.then(QueryStats.of_overhead(LEARNING, learning))
            room = self._unpromised()
            if folder and room is not None:
                room -= sent_by_unfinished_jobs(folder)
            store.stats = store.stats.then(
                check_same_model(
                    executor.call, self.model, folder, room, self.criterion.reads_classes
                )
            )
            try:
                make_search = self.prepare(executor, folder)
                if store.units < units:
                    store.drop_unfinished()
                    self._run_units(units, make_search, customise, executor, folder)
            except NoGradients as reason:
                raise self.method.lacks_gradients(reason) from reason
        result = self._result(folder, used, time.perf_counter() - began)
        if folder and not folder.finished:
            if result.patch:
                save_png(result.patch.image, folder.file("patch.png"))
            folder.update(**self._description())
        if folder:
            folder.update(summary=result.summary())
        return result

    def choose_images(self) -> None:
        """Narrow `source` to the images that get a row."""

    def prepare(self, executor: Executor, folder: RunFolder | None) -> Callable[..., Search]:
        """Do what comes before the first unit, and say how each unit is to be searched."""
        return self.method.make_search

    def trained_patch(self, rows: Rows) -> TrainedPatch | None:
        return None

    def _result(self, folder: RunFolder | None, used: dict[str, Any], seconds: float) -> Result:
        store, rows, classes = self.store, self.store.rows, self.store.classes
        criterion, warning = self.criterion, store.accuracy.warning
        if criterion.reads_classes and not classes.names:
            classes = Classes(range(max(store.stats.columns or 0, 2)))
        each_image = rows.index != rows.index.roll(1)
        labels = rows.labels[each_image] if self._labelled else None
        if fault := notes.one_class(rows.clean_predicted[each_image], labels, classes):
            rows = verdicts.distrusting(rows, [(rows.correct, Detail.ONE_CLASS)])
            warn(fault)
        if folder and folder.finished:
            seconds = folder.record()["summary"]["seconds"]
        else:
            store.close_table(rows)
        return Result.joined(
            [replace(rows, index=self.source.place_among_given(rows.index))],
            names=[self.source.names[place] for place in rows.index.tolist()],
            method=self.method,
            criterion=None if isinstance(criterion, TopClass) else str(criterion),
            reads_classes=criterion.reads_classes,
            mask=str(self.mask) if self.mask else None,
            settings=used,
            overhead=store.stats.overhead,
            surrogate_passes=store.stats.surrogate_passes,
            surrogate_seconds=store.stats.surrogate_seconds,
            labelled=self._labelled,
            classes=classes,
            fault=fault,
            notes=[
                *([Note(warning, "near_chance")] if warning else []),
                *notes.closing_notes(
                    rows, store.stats, self.model.outputs == "auto" and criterion.reads_kind
                ),
                *notes.about_model(self.model, store.stats.overhead),
                *notes.about_resizing(self.model, rows),
                *filter(None, [fault]),
                *map(notes.same_weights, twins_among(self.surrogates, self.model)),
                *notes.classes_left_out(
                    rows, self.source.classes_given if criterion.reads_classes else None
                ),
                *(folder.read_back_notes() if folder else []),
            ],
            history=store.history,
            seconds=seconds,
            folder=folder.path if folder else None,
            patch=self.trained_patch(rows),
            read_adversarial=store.adversarial,
        )

    def _begin(
        self, folder: RunFolder | None, device: torch.device, customise: object
    ) -> dict[str, Any]:
        """The settings with their defaults filled in. A folder with another run's is refused."""
        decisive = asdict(self.settings) | {
            "unit_size": self.unit_size,
            "target": self.targets.describe(),
        }
        used = asdict(self.engine) | decisive | {"device": str(device)}
        used |= {"criterion": self.criterion.option, "mask": self.mask and self.mask.option}
        used["starts"] = self.starts.source.origin if self.starts.given else None
        used["surrogate"] = [surrogate.name for surrogate in self.surrogates]
        if not isinstance(self.criterion, TopClass) and not self.criterion.option:
            used["criterion"] = self.criterion.describe()
        used["batch_size"] = batch_size_for(self.model, self.source.shape, device, self.engine)
        if folder:
            decisive |= {"device": device.type, **customise_identity(customise)}
            decisive |= self.conditions_identity()
            if self.shares_max_queries:
                del decisive["max_queries"]
            if isinstance(decisive["target"], list):
                decisive["target"] = f"checksum {checksum(self.targets.per_image)}"
            folder.begin(
                model=model_identity(self.model),
                images=images_identity(self.source),
                method=self.method.describe(),
                settings=decisive,
                code=code_identity(self.model),
            )
            if not folder.finished:
                folder.update(
                    **self._description(),
                    settings=used,
                    needs_python=bool(customise) or self.needs_python,
                )
        return used

    def _sizes(self, device: torch.device) -> tuple[int, int]:
        """The images in a unit, and the searches that run together."""
        fitting = searches_that_fit(self.source.shape, device)
        if self.method.needs_gradients and device.type == "cpu":
            fitting = min(fitting, 256)  # their units cannot be resumed part of the way
        per_image = self.targets.per_image_searches(len(self.model.class_names) or 10)
        unit_size = self.settings.unit_size or max(1, fitting // per_image)
        return unit_size, max(unit_size, fitting)

    def _run_units(
        self,
        units: int,
        make_search: Callable[..., Search],
        customise: Any,
        executor: Executor,
        folder: RunFolder | None,
    ) -> None:
        store, under_way = self.store, self._under_way
        if units < executor.slots:
            warn(
                f"{units} work unit(s) cannot keep {executor.slots} workers busy. Lower unit_size."
            )
        for number in range(store.units, units):
            while len(under_way) >= executor.slots or (under_way and self._must_run_alone()):
                self._collect()
            start = number * self.unit_size
            stop = min(start + self.unit_size, len(self.source))
            with private_global_generators(derived_seed(self.settings.seed, number, 2)):
                images, labels = self.source.read(start, stop)
            allowance, known = self._unpromised(), self.source.labels
            if allowance is not None and executor.slots > 1:
                allowance = min(allowance, self._ample())
            highest = None if known is None else known.amax(0, keepdim=True)
            index = torch.tensor(self.source.places[start:stop], device="cpu")
            masks = None if self.masks is None else self.masks[start:stop].clone()
            unit = Unit(
                self.method, make_search, self.criterion, customise, self.settings, allowance,
                self.engine, self.targets, self.group_size, highest, number, start, images, labels,
                index, masks, self._starts_of(slice(start, stop)), store.stats, store.accuracy,
            )  # fmt: skip
            recorder = recorder_for(folder, f"unit-{number}", not self.method.needs_gradients)
            wait = executor.start(unit, recorder, self._report if self.progress else None)
            under_way.append(_UnderWay(unit, wait, recorder))
        while under_way:
            self._collect()

    def _starts_of(self, part: slice) -> UnitStarts:
        targets, starts = self.targets.per_image, self.starts
        if self.method.needs_gradients or not (self.targets.targeted or starts.given):
            return NO_STARTS
        targets = None if targets is None else targets[part]
        return starts.for_unit(part, self.source.places[part], targets)

    def _unpromised(self) -> int | None:
        """What `max_queries` has left beside the units under way; None if there is no such cap."""
        if self.settings.max_queries is None:
            return None
        promised = sum(own.unit.max_queries or 0 for own in self._under_way)
        return self.settings.max_queries - self.store.stats.sent - promised

    def _ample(self) -> int:
        """Twice a unit's worst case, retries being likely."""
        classes = self.store.stats.columns or len(self.model.class_names) or UNLIMITED
        searches = self.unit_size * self.targets.per_image_searches(max(classes, 2))
        return 2 * searches * self.settings.budget

    def _must_run_alone(self) -> bool:
        left = self._unpromised()
        return left is not None and left < self._ample()

    def _collect(self) -> None:
        unit, wait, recorder = self._under_way[0]
        finished = wait()
        self.store.add(finished, unit.images)
        if finished.failure:
            raise finished.failure
        self._under_way.popleft()
        recorder.remove()

    def _report(self, share: float, fooled: int) -> None:
        assert self.progress is not None
        before = self.store.units * self.unit_size
        done = before + share * min(self.unit_size, len(self.source) - before)
        self.progress(
            Progress.of_search(done / len(self.source), self.sent, self.store.fooled + fooled)
        )

    @property
    def _labelled(self) -> bool:
        if not self.criterion.reads_classes:
            return getattr(self.criterion, "truth", None) is not None
        return self.source.labels is not None or self.store.accuracy.answered > 0

    def _description(self) -> dict[str, Any]:
        return {
            "model": self.model.describe() | self.store.stats.about_model(),
            "class_names": self.store.classes.names,
            "images": self.source.describe()
            | {"labels": "given" if self._labelled else "predicted"},
            "method": self.method.describe(),
        }
