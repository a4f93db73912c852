"""A whole attack: its images cut into work units, and their results gathered."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from evo_attack.criteria import Criterion, TargetClass, TopClass, WrongClass
from evo_attack.data.classes import Classes, require_known
from evo_attack.data.image_format import check_size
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
from evo_attack.models.devices import batch_size_for
from evo_attack.models.model import Model
from evo_attack.oracle.counting import UNLIMITED
from evo_attack.oracle.statistics import LEARNING, QueryStats
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results import notes, verdicts
from evo_attack.results.attack import Detail, Result, Rows, TrainedPatch
from evo_attack.results.base import Note
from evo_attack.settings import AttackSettings, EngineSettings
from evo_attack.storage import top_up
from evo_attack.storage.attack_store import AttackStore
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
from evo_attack.storage.top_up import Earlier, earlier_selection, sample_of
from evo_attack.tasks.attack_unit import Unit
from evo_attack.tasks.starts import NO_STARTS, Starts, UnitStarts
from evo_attack.tasks.unit_queue import UnderWay, UnitQueue, unit_sizes
from evo_attack.threats import PatchThreat, PixelThreat

SURROGATE_PASSES = {False: 2, True: 8}
"""By whether the model is behind a URL, where a query is worth more local work."""


class AttackRun:
    """Checks on creation all that can be checked without asking the model.

    Attributes:
        shares_max_queries: Whether that is only what a larger run has left, and so may change.
        paid_for_learning: Whether another part of such a run has counted `model.learning_cost`.
        raisable: The limits that a top-up may raise.
    """

    shares_max_queries = paid_for_learning = False
    raisable: tuple[str, ...] = ("budget", "max_queries", "count", "top_ups")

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
        self._on_other_images = partial(
            AttackRun, model, method=method, criterion=criterion, mask=mask, settings=settings,
            engine=engine, progress=None, starts=starts, surrogates=surrogates,
        )  # fmt: skip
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
        self._queue: UnitQueue | None = None

    @property
    def sent(self) -> int:
        return self.store.stats.sent + (self._queue.sent if self._queue else 0)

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

    def announce(self, runs: int) -> None:
        others = self.targets.per_image_searches(len(self.model.class_names))
        worst, cap = (
            len(self.source) * self.settings.budget * abs(others),
            self.settings.max_queries,
        )
        announce(self.model, cap and cap * runs, worst * runs, per_class=others < 0)

    @torch.inference_mode(False)
    def run(self, folder: RunFolder | None, customise: Customise | None) -> Result:
        began = time.perf_counter()
        with open_executor(self.model, self.engine, self.surrogates) as executor:
            self.unit_size, self.group_size = self._sizes(executor.device)
            used = self._begin(folder, executor.device, customise)
            self.choose_images(folder)
            units = self._take_up(folder, executor)
            try:
                make_search = self.prepare(executor, folder)
                if self.store.units < len(units):
                    self.store.drop_unfinished()
                    self._run_units(units, make_search, customise, executor, folder)
            except NoGradients as reason:
                raise self.method.lacks_gradients(reason) from reason
        used["batch_size"] = self.store.stats.batch_size or used["batch_size"]
        result = self._result(folder, used, time.perf_counter() - began)
        if folder and folder.finished:
            return folder.read_back(result)
        if folder:
            if result.patch:
                save_png(result.patch.image, folder.file("patch.png"))
            folder.update(**self._description(), settings=used, summary=result.summary())
        return result

    def require_same_model(self, folder: RunFolder, room: int | None) -> None:
        """Refuse the folder as `run` would, at a cost within `room`, and attack nothing."""
        with open_executor(self.model, self.engine) as executor:
            self.unit_size, self.group_size = self._sizes(executor.device)
            self._begin(folder, executor.device, None)
            check_same_model(executor.call, self.model, folder, room, self.criterion.reads_classes)

    def choose_images(self, folder: RunFolder | None) -> None:
        """Narrow `source` to the images that get a row."""

    def needed(self, images: Sequence[int]) -> Tensor:
        """Which of these a top-up is to go on with."""
        return torch.ones(len(images), dtype=torch.bool, device="cpu")

    def _take_up(self, folder: RunFolder | None, executor: Executor) -> list[list[int]]:
        """Each unit's images. The folder's results are checked and taken in, or else reopened."""
        if folder:
            top_up.clear_finished_units(folder)
        stages = folder.record().get("stages", []) if folder else []
        before = self.earlier_places if folder and folder.raised else self.source.places
        units, learning = self._units(before, stages), self.model.learning_cost
        learning *= not self.paid_for_learning
        self.store = AttackStore(self.source, self.model, folder)
        self.store.load(len(units), self.method, self.earlier_budget)
        sent = self.store.stats.sent + learning + (sent_by_unfinished_jobs(folder) if folder else 0)
        most = self.settings.max_queries
        if folder and not self.shares_max_queries:
            folder.require_room(most, sent)
        checks = check_same_model(
            executor.call, self.model, folder, most and most - sent, self.criterion.reads_classes
        )
        if folder and folder.raised:
            top_up.set_aside(folder, self.store, before, self.model.classes)
            if len(before) < len(self.source):
                stages.append(sorted(set(before).difference(*stages)))
            folder.reopen(stages=stages, reopening=True)
            top_up.clear_finished_units(folder)
            units = self._units(self.source.places, stages)
            self.store = AttackStore(self.source, self.model, folder)
        self.store.stats = self.store.stats.then(QueryStats.of_overhead(LEARNING, learning))
        self.store.stats = self.store.stats.then(checks)
        return units

    def _units(self, places: Sequence[int], stages: list[list[int]]) -> list[list[int]]:
        """The images that a top-up has added get units of their own, after those of `stages`."""
        within = {place: at for at, place in enumerate(places)}
        rest = sorted(set(places).difference(*stages))
        return [
            [within[place] for place in unit]
            for stage in (*stages, rest)
            for unit in batched(stage, self.unit_size, strict=False)
        ]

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
        if not (folder and folder.finished):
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
        used = asdict(self.engine) | asdict(self.settings) | {"device": str(device)}
        used |= {"unit_size": self.unit_size, "target": self.targets.describe()}
        used |= {"criterion": self.criterion.option, "mask": self.mask and self.mask.option}
        used["starts"] = self.starts.source.origin if self.starts.given else None
        used["surrogate"] = [surrogate.name for surrogate in self.surrogates]
        if not isinstance(self.criterion, TopClass) and not self.criterion.option:
            used["criterion"] = self.criterion.describe()
        used["batch_size"] = batch_size_for(self.model, self.source.shape, device, self.engine)
        self.earlier_budget, self.earlier_places = self.settings.budget, self.source.places
        if folder is None:
            return used
        shared = {"unit_size": self.unit_size, "device": device.type}
        shared |= customise_identity(customise)
        shared["top_ups"] = folder.within.top_ups if folder.within else 0
        record, identity = folder.record(), self._identity(shared, self.shares_max_queries)
        self.earlier_budget = record.get("settings", used)["budget"]
        comparable = identity
        if self.raisable and (earlier := earlier_selection(record, self.source)):
            smaller = self._on_other_images(earlier)
            self.earlier_places = earlier.places
            comparable = smaller._identity(shared, self.shares_max_queries)
            comparable["images"]["count"] = len(self.source)
        folder.begin(self.raisable, **comparable)
        folder.describe(
            **self._description(),
            identity=identity,
            sample=sample_of(self.source),
            settings=used,
            needs_python=bool(customise) or self.needs_python,
        )
        return used

    def _identity(self, shared: dict[str, Any], without_cap: bool) -> dict[str, Any]:
        settings = asdict(self.settings) | shared | self.conditions_identity()
        settings["target"] = self.targets.describe()
        if isinstance(settings["target"], list):
            settings["target"] = f"checksum {checksum(self.targets.per_image)}"
        if without_cap:
            del settings["max_queries"]
        return {
            "model": model_identity(self.model),
            "images": images_identity(self.source),
            "method": self.method.describe(),
            "settings": settings,
            "code": code_identity(self.model),
        }

    def _sizes(self, device: torch.device) -> tuple[int, int]:
        """The images in a unit, and the searches that run together."""
        per_image = self.targets.per_image_searches(len(self.model.class_names) or 10)
        return unit_sizes(
            self.method, self.source.shape, device, per_image, self.settings.unit_size
        )

    def _run_units(
        self,
        units: list[list[int]],
        make_search: Callable[..., Search],
        customise: Any,
        executor: Executor,
        folder: RunFolder | None,
    ) -> None:
        store = self.store
        queue = self._queue = UnitQueue(store, folder, self.method, self.settings)
        if len(units) < executor.slots:
            warn(
                f"{len(units)} work unit(s) cannot keep {executor.slots} workers busy. "
                "Lower unit_size."
            )
        numbers, self._unit_sizes = range(store.units, len(units)), list(map(len, units))
        queue.expect(numbers)
        for number in numbers:
            allowance = queue.make_room(number, executor.slots, self._ample)
            members, known = units[number], self.source.labels
            with private_global_generators(derived_seed(self.settings.seed, number, 2)):
                images, labels = self.source.take(members)
            highest = None if known is None else known.amax(0, keepdim=True)
            places = torch.tensor(members, device="cpu")
            recorder = recorder_for(folder, f"unit-{number}", not self.method.needs_gradients)
            earlier = Earlier.load(
                folder, number, places, images, self.needed(members), self.method, self.settings
            )
            if earlier and not earlier.open.any():
                finished = partial(replace, earlier.unit)
                queue.add(UnderWay(images, recorder.sent, finished, recorder, None))
                continue
            unit = Unit(
                self.method, make_search, self.criterion, customise, self.settings, allowance,
                self.engine, self.targets.of(members), self.group_size, highest, number, places,
                images, labels, self.source.place_among_given(places),
                None if self.masks is None else self.masks[places], self._starts_of(members),
                store.stats, store.accuracy,
                earlier.stops(recorder.pending > 0) if earlier else None,
            )  # fmt: skip
            wait = executor.start(unit, recorder, self._report if self.progress else None)
            queue.add(UnderWay(images, allowance, wait, recorder, earlier))
        queue.finish()

    def _starts_of(self, members: list[int]) -> UnitStarts:
        if self.method.needs_gradients or not (self.targets.targeted or self.starts.given):
            return NO_STARTS
        places = [self.source.places[at] for at in members]
        return self.starts.for_unit(members, places, self.targets.of(members).per_image)

    def _ample(self) -> int:
        """Twice a unit's worst case, retries being likely."""
        classes = self.store.stats.columns or len(self.model.class_names) or UNLIMITED
        searches = self.unit_size * self.targets.per_image_searches(max(classes, 2))
        return 2 * searches * self.settings.budget

    def _report(self, share: float, fooled: int) -> None:
        assert self.progress is not None
        number = self.store.units
        done = sum(self._unit_sizes[:number]) + share * self._unit_sizes[number]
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
