"""An audit: a check, the least change under each threat, the survivors, and fooling images."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from evo_attack.criteria import WrongClass
from evo_attack.data.sampling import Selection
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError
from evo_attack.executors.progress import OnProgress, announce
from evo_attack.methods.audit_steps import Step, audit_steps, usual_threats
from evo_attack.methods.query_only import Pixel
from evo_attack.models.loading import load_model
from evo_attack.models.model import Model
from evo_attack.models.surrogates import AUTO, load_surrogates
from evo_attack.oracle.counting import UNLIMITED
from evo_attack.randomness import private_global_generators
from evo_attack.results.attack import Detail
from evo_attack.results.audit import Audit
from evo_attack.results.audit_findings import audit_findings
from evo_attack.results.base import Note
from evo_attack.results.fooling import Fooled
from evo_attack.results.least_changes import LeastChanges
from evo_attack.settings import AttackSettings, EngineSettings, FoolingLimits
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.identity import model_identity
from evo_attack.storage.tables import save_audit
from evo_attack.storage.top_up import sample_of, selection_in
from evo_attack.tasks.audit_budgets import Budgets
from evo_attack.tasks.audit_effort import (
    SERVED_QUERIES,
    Effort,
    counting_operations,
    images_for,
)
from evo_attack.tasks.audit_fooling import (
    CONFIDENCE,
    fooling_choices,
    make_fooling_images,
)
from evo_attack.tasks.check import run_check
from evo_attack.tasks.class_learning import Subject
from evo_attack.tasks.survivors import SurvivorsRun
from evo_attack.tasks.trials import TrialRunner, Turn

LEAST_CLOSENESS = 0.15
SURROGATE_PASSES = 2
FEWEST_PIXELS, PIXELS_PER_QUERY = 5, 0.25
FEWEST_PER_IMAGE = 100
LEAST_GROWTH = 1.4
"""A top-up takes more images only if it can afford so many times more."""
OpenFor = Callable[[Model, Selection], ImageSource]


class AuditRun:
    """Each step's budget follows from what is left, and from how much it may change the verdict.

    Attributes:
        plan: What has been decided, which a resumed audit keeps to.
    """

    def __init__(
        self,
        model: Model,
        open_for: OpenFor,
        selection: Selection,
        effort: Effort,
        surrogate: Any,
        engine: EngineSettings,
        progress: OnProgress | None,
        folder: RunFolder | None,
    ) -> None:
        self.given, self.open_for, self.selection = model, open_for, selection
        self.effort, self.surrogate, self.engine = effort, surrogate, engine
        self.progress, self.folder = progress, folder
        self.plan: dict[str, Any] = folder.record().get("plan", {}) if folder else {}
        self.findings: list[Note] = []
        effort.earlier_seconds = self.plan.get("seconds", 0)

    def run(self) -> Audit:
        folder = self.folder
        self._prepare()
        shape = self.subject.source.shape
        self.steps, self.changes = audit_steps(shape), LeastChanges(self.runner.trials)
        with private_global_generators(seed=0):
            self._originals = self.subject.source.images(0, len(self.subject.source))
        self.budgets = Budgets(self.allowance, self.effort, self.plan, self.runner, folder)
        self._share_left = 1.0
        self._take_steps(of_survivors=False)
        if not self.changes.whole_runs:
            raise InputError("Too few queries are left for a search. Allow more, or fewer images.")
        fooled = self._fooling_images()  # before the survivors, which get all that is left
        self._take_steps(of_survivors=True)
        threats = [own for own in usual_threats(shape) if own.name in self.changes.ceilings]
        check = self.plan["check"]
        audit = Audit(
            self.given.name, self.changes, threats, fooled, check,
            [*audit_findings(check, self.changes), *self.findings], self.allowance,
            self.effort.seconds, folder.path if folder else None, [],
        )  # fmt: skip
        if folder and folder.finished:
            return folder.read_back(audit)
        if folder:
            self.budgets.save_plan()
            save_audit(audit, folder, **self._description())
        return audit

    def _take_steps(self, of_survivors: bool) -> None:
        ceilings = [step.entry.method.threat for step in self.steps if not step.entry.last]
        for number, step in enumerate(self.steps, 1):
            if step.entry.last == of_survivors and (turn := self._turn(number, step)):
                has_probes, trial = self.runner.has_begun(turn), self.runner.run(turn)
                self.changes.add_latest(self._originals, list(dict.fromkeys(ceilings)))
                if self.folder and has_probes and trial.result:
                    self.folder.knows_model = True

    def _fooling_images(self) -> Fooled | None:
        budgets, budget = self.budgets, self.budgets.for_fooling()
        if not self.plan.get("fooling"):
            self.plan["fooling"] = fooling_choices(self.changes.first, budget, self._has_gradients)
            budgets.save_plan()
        if not (chosen := self.plan["fooling"]):
            return None
        limits = FoolingLimits(budget, None, CONFIDENCE, max(budgets.fooling_room, 2))
        fooled = make_fooling_images(
            self.subject, chosen, limits, self.selection.seed, self.engine, self.folder
        )
        budgets.fooling_sent = fooled.summary()["total_queries"]
        return fooled

    def _prepare(self) -> None:
        """The check, whose better options are taken, and then the allowance and the images."""
        folder, plan, selection, engine = self.folder, self.plan, self.selection, self.engine
        if "check" not in plan:
            self._check()
        check = plan["check"]
        model = load_model(self.given, **check["better"]) if check["better"] else self.given
        self.allowance = self.effort.allowance(
            model, tuple(check["shape"]), plan["total"], engine.device,
            check["queries_per_second"], plan["operations"],
        )  # fmt: skip
        limit, earlier = selection.limit, plan.get("images", 0)
        if not (limit or selection.first):
            limit = images_for(self.allowance, model.differentiable)
            limit = limit if limit >= LEAST_GROWTH * earlier else earlier
        plan["images"] = limit or selection.first
        selection = selection_in(folder, limit, selection.first, selection.seed)
        if folder:
            named = self.surrogate if isinstance(self.surrogate, str | None) else "given"
            folder.begin(
                ("allowance", "count"),
                model=model_identity(self.given),
                settings={"allowance": self.allowance, "seed": selection.seed, "surrogate": named},
                images={"count": min(plan["images"], plan["total"])},
            )
        room = self.allowance - check["queries"]
        self.subject = Subject(
            model, lambda own: self.open_for(own, selection), engine, room, None, [folder]
        )
        if (images := len(self.subject.source)) * FEWEST_PER_IMAGE > self.allowance:
            raise InputError(
                f"{self.allowance:,} queries are too few for an audit of {images:,} images. Leave "
                f"out limit, or allow {images * FEWEST_PER_IMAGE:,} or more (--max-queries)."
            )
        self.runner = TrialRunner(
            [self.subject], WrongClass(), None, None, engine, self.progress, folder
        )
        if folder:
            folder.describe(sample=sample_of(self.subject.source))

    def _check(self) -> None:
        def open_all(model: Model) -> ImageSource:
            source = self.open_for(model, Selection())
            self.plan["total"] = source.total
            return source

        model, effort = self.given, self.effort
        most = effort.max_queries or (SERVED_QUERIES if model.remote else None)
        if model.remote and (effort.max_queries or not effort.minutes):
            announce(model, most, UNLIMITED)
        engine = replace(self.engine, compile=False)  # which so few queries would not repay
        with counting_operations(model) as counts:
            checked = run_check(model, open_all, engine, most and most // 4)
        self.plan["check"] = checked.summary() | {"shape": list(checked.shape)}
        self.plan["operations"] = sum(counts) // checked.queries

    @property
    def _has_gradients(self) -> bool:
        """Until a search finds that it has none, or that they are zero."""
        tried = [trial.result for trial in self.runner.trials if trial.sees == "gradients"][:1]
        return self.subject.model.differentiable and all(
            own and 2 * own.has_detail(Detail.NO_GRADIENT).sum() <= own.attacked.sum()
            for own in tried
        )

    def _has_surrogate(self) -> bool:
        """It is loaded when it is first needed. A public one that will not load is done without."""
        shape, loaded = self.subject.source.shape, self.runner.surrogates
        by_default = isinstance(self.surrogate, str) and self.surrogate == AUTO
        if shape not in loaded:
            try:
                unwanted = by_default and self._has_gradients
                loaded[shape] = load_surrogates(None if unwanted else self.surrogate, shape)
            except InputError as error:
                if not by_default:
                    raise
                loaded[shape] = []
                text = f"No surrogate was used, so the verdict may be too kind. {error}"
                self.findings.append(Note(text, "no_surrogate"))
        return bool(loaded[shape])

    def _applies(self, step: Step) -> bool:
        entry = step.entry
        if entry.last and entry.method.threat.name not in self.changes.ceilings:
            return False  # the model cannot support that threat
        if entry.sees == "gradients":
            return self._has_gradients
        if step.without_gradients:
            return not self._has_gradients
        if entry.labels_only and entry.method.threat.name == "linf":
            return self.plan["check"]["outputs"] != "labels"  # or it has been run already
        return self._has_surrogate() if entry.with_surrogate else True

    def _turn(self, number: int, step: Step) -> Turn | None:
        entry, runner, changes = step.entry, self.runner, self.changes
        if step.narrows:
            entry = entry._replace(method=Pixel(self._usual_pixels(step), shrink=True))
        settings = AttackSettings(
            seed=self.selection.seed + entry.last,
            max_queries=max(self.budgets.for_attacks, 1),
            surrogate_passes=SURROGATE_PASSES,
        )
        done = min(self.budgets.sent / self.allowance, 1)
        turn = Turn(number, self.given.name, self.subject, entry, settings, (done, done))
        begun, places = runner.has_begun(turn), list(self.subject.source.places)
        if not self._applies(step) and not begun:
            return None
        if entry.last:
            survivors = changes.survivors(entry.method.threat)
            make_run = partial(SurvivorsRun, earlier=changes.first, survivors=survivors)
            turn, places = turn._replace(make_run=make_run), changes.first.index[survivors].tolist()
            later = sum(map(self._weight, filter(self._applies, self.steps[number:])))
            weight = self._weight(step)
            share = weight / (weight + later) if weight else 0
        else:
            share = step.weight / self._share_left
            self._share_left -= step.weight
        if not (budget := self.budgets.for_each_image(turn, places, share)):
            return None
        span = done, min(done + budget * len(places) / self.allowance, 1)
        return turn._replace(settings=replace(settings, budget=budget), span=span)

    def _usual_pixels(self, step: Step) -> int:
        """As many as have been enough for half of the images, if so many can be dropped in time."""
        most, changes = int(step.entry.method.threat.bound), self.changes
        if "pixels" not in self.plan:
            found = (
                changes.distance["pixel"][changes.attacked]
                if changes.whole_runs
                else torch.zeros(0)
            )
            usual = float(found.median()) if len(found) else most
            usual = min(usual, PIXELS_PER_QUERY * self.allowance / len(self.subject.source))
            self.plan["pixels"] = int(min(max(usual, FEWEST_PIXELS), most))
        return self.plan["pixels"]

    def _weight(self, step: Step) -> float:
        """A survivor is worth more the nearer its least change is to the bound."""
        threat = step.entry.method.threat
        least = self.changes.distance[threat.name][self.changes.survivors(threat)]
        return step.weight * float((threat.bound / least).clamp(min=LEAST_CLOSENESS).sum())

    def _description(self) -> dict[str, Any]:
        surrogate = self.surrogate
        names = [own.name for loaded in self.runner.surrogates.values() for own in loaded]
        settings: dict[str, Any] = {"max_queries": self.allowance, "seed": self.selection.seed}
        settings |= {"no_surrogate": surrogate is None, **asdict(self.engine)}
        settings["surrogate"] = [] if isinstance(surrogate, str) and surrogate == AUTO else names
        return {
            "model": self.given.describe(),
            "images": self.subject.source.describe(),
            "settings": settings,
            "needs_python": self.runner.needs_python,
        }
