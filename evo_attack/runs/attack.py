"""A whole attack: its images cut into work units, and their results gathered."""

import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from deap.base import Toolbox
from deap.tools import Logbook

from evo_attack.classes import require_known
from evo_attack.data.pictures import save_png
from evo_attack.data.source import ImageSource
from evo_attack.errors import EvoAttackWarning, InputError
from evo_attack.evolve.referee import Referee
from evo_attack.image_format import Shape, check_size
from evo_attack.methods import Method
from evo_attack.models.model import Model
from evo_attack.models.session import open_session
from evo_attack.oracle import Oracle
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results import NONE, Result, Rows, TrainedPatch
from evo_attack.runs import notes
from evo_attack.runs.attack_store import AttackStore
from evo_attack.runs.folder import RunFolder
from evo_attack.runs.progress import OnProgress, Progress, announce
from evo_attack.runs.searches import StartSearch, start_search
from evo_attack.runs.targets import Targets
from evo_attack.runs.unit import Plan, Unit
from evo_attack.settings import AttackSettings, EngineSettings
from evo_attack.whitebox.gradients import no_gradients


def default_unit_size(shape: Shape, device: torch.device) -> int:
    """A search keeps some 200 bytes per pixel, so a unit takes 0.2 GB on a CPU and 2 on a GPU."""
    pixels, most = (2**20, 1024) if device.type == "cpu" else (2**23, 4096)
    return min(max(pixels // (shape[1] * shape[2]), 1), most)


class AttackRun:
    """Checks on creation all that can be checked without asking the model."""

    def __init__(
        self,
        model: Model,
        source: ImageSource,
        method: Method,
        target: Any,
        settings: AttackSettings,
        engine: EngineSettings,
        progress: OnProgress | None,
    ) -> None:
        check_size(source.shape)
        method.check_shape(source.shape)
        if method.shrinks and settings.confidence is not None:
            raise InputError("A search can go on for confidence or to shrink, but not for both.")
        if method.query_only_twin and not model.differentiable:
            raise no_gradients(method, f"{model.name} gives none")
        if method.query_only_twin and settings.access != "scores":
            raise no_gradients(method, f"access={settings.access!r} hides them")
        self.model, self.source, self.method = model, source, method
        self.settings, self.engine, self.progress = settings, engine, progress
        self.targets = Targets.given(target, len(source), model.classes)
        if model.class_names:
            require_known(source.labels, len(model.class_names), "The labels")
            require_known(self.targets.per_image, len(model.class_names), "The targets")
        self.history = Logbook()
        self.oracle: Oracle | None = None
        self.patch: TrainedPatch | None = None
        self.warning: str | None = None
        self.labelled = source.labels is not None
        self.answered = self.correct = self.searched = self.fooled = 0

    @torch.inference_mode(False)
    def run(self, folder: RunFolder | None, customise: Callable[[Toolbox], None] | None) -> Result:
        began, settings, shape = time.perf_counter(), self.settings, self.source.shape
        with open_session(self.model, self.engine.device, self.engine.compile) as session:
            oracle = Oracle(
                session,
                shape,
                self.engine,
                access=settings.access,
                max_queries=settings.max_queries,
            )
            unit_size = settings.unit_size or default_unit_size(shape, oracle.device)
            self.oracle = oracle
            start = self.prepare(oracle)
            store = AttackStore(self.source, self.model.classes, folder)
            plan = Plan(self.method, start, settings, self.targets, unit_size, customise)
            used = asdict(settings) | asdict(self.engine) | {"target": self.targets.describe()}
            used.update(oracle.describe_engine(), unit_size=unit_size)
            if folder:
                folder.begin()
                folder.update(**self._description(oracle), settings=used)
            for number in range(-(-len(self.source) // unit_size)):
                self._run_unit(plan, oracle, number, store)
        rows = Rows.joined(store.parts)
        closing = notes.closing_notes(rows, oracle, self.model.outputs != "auto")
        result = Result.joined(
            [rows],
            method=self.method,
            settings=used,
            overhead=dict(oracle.overhead),
            notes=([self.warning] if self.warning else []) + closing,
            history=self.history,
            seconds=time.perf_counter() - began,
            folder=folder.path if folder else None,
            patch=self.patch,
            read_adversarial=store.adversarial,
        )
        if folder and self.patch:
            save_png(self.patch.image, folder.file("patch.png"))
        if folder:
            folder.update(**self._description(oracle), summary=result.summary())
        return result

    @property
    def sent(self) -> int:
        return self.oracle.sent if self.oracle else 0

    def announce(self) -> None:
        others = len(self.model.class_names) - 1 if self.targets.rule == "all" else 1
        worst = len(self.source) * self.settings.budget * abs(others)
        announce(self.model, self.settings.max_queries, worst, per_class=others < 0)

    def prepare(self, oracle: Oracle) -> StartSearch:
        """Do what comes before the first unit, and say how each unit is to be searched."""
        return start_search

    def _run_unit(self, plan: Plan, oracle: Oracle, number: int, store: AttackStore) -> None:
        start = number * plan.unit_size
        stop = min(start + plan.unit_size, len(self.source))
        generator = torch.Generator(oracle.device)
        generator.manual_seed(derived_seed(self.settings.seed, number))
        reading = oracle.reading.kind
        with private_global_generators(derived_seed(self.settings.seed, number, 1)):
            unit = Unit(plan, oracle, start, *self.source.read(start, stop))
            if self.source.labels is not None and number == 0 and oracle.columns:
                require_known(self.source.labels, oracle.classes, "The labels")
            self._watch_accuracy(unit)
            for finished in unit.attack(generator, self._report):
                if number and oracle.columns == 1 and oracle.reading.kind != reading:
                    raise InputError(
                        "The model's one output looked like a probability, and then left [0, 1]. "
                        "Say that it is a logit: outputs='logits' or --outputs logits."
                    )
                store.add(finished)
                if finished.failure:
                    raise finished.failure
                self.history += [{"unit": number, **line} for line in finished.history]
                self.searched += len(finished.rows)
                self.fooled += int(finished.rows.success.sum())

    def _watch_accuracy(self, unit: Unit) -> None:
        if unit.given_labels is None or self.warning:
            return
        self.labelled = True
        self.answered += int((unit.predicted != NONE).sum())
        self.correct += int((unit.predicted == unit.given_labels).sum())
        self.warning = notes.near_chance(self.correct, self.answered, unit.oracle.classes)
        if self.warning:
            warnings.warn(self.warning, EvoAttackWarning, stacklevel=5)

    def _report(self, referee: Referee) -> None:
        if self.progress is None:
            return
        oracle = referee.oracle
        total = len(self.source) * (oracle.classes - 1 if self.targets.rule == "all" else 1)
        ahead = int(oracle.remaining(referee.active).sum()) / oracle.budget
        done = self.searched + len(referee.fooled) - ahead
        self.progress(
            Progress.of_search(done / total, oracle.sent, self.fooled + int(referee.fooled.sum()))
        )

    def _description(self, oracle: Oracle) -> dict[str, Any]:
        return {
            "model": oracle.describe_model(),
            "images": self.source.describe()
            | {"labels": "given" if self.labelled else "predicted"},
            "method": self.method.describe(),
        }
