"""An audit: a check, the least change under each threat, the survivors, and fooling images."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from statistics import median_low
from typing import Any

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
from evo_attack.results.least_changes import THOROUGH_BUDGET, LeastChanges
from evo_attack.settings import AttackSettings, EngineSettings
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.identity import model_identity
from evo_attack.storage.tables import save_audit
from evo_attack.storage.top_up import sample_of, selection_in
from evo_attack.tasks.audit_effort import (
    SECONDS_PER_GENERATION,
    SERVED_QUERIES,
    Effort,
    images_for,
    operations,
)
from evo_attack.tasks.audit_fooling import (
    FOOLING_PART,
    fooling_budget,
    fooling_choices,
    make_fooling_images,
)
from evo_attack.tasks.check import run_check
from evo_attack.tasks.class_learning import Subject
from evo_attack.tasks.survivors import SurvivorsRun
from evo_attack.tasks.trials import TrialRunner, Turn

LEAST_BUDGET = 12
SPARE_SHARE, MOST_SPARE = 0.03, 300
"""Left unplanned, for retries and for knowing the model again."""
LEAST_CLOSENESS = 0.15
SURROGATE_PASSES = 2
FEWEST_PIXELS = 5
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
        self._fooling_sent = self.runner.sent_by(FOOLING_PART)
        self._share_left, self._clock = 1.0, (time.perf_counter(), self._sent())
        self._take_steps(of_survivors=False)
        if not self.changes.whole_runs:
            raise InputError("Too few queries are left for a search. Allow more, or fewer images.")
        # Before the survivors, which get all that is left.
        fooled = self._fooling_images()
        self._fooling_sent = fooled.summary()["total_queries"] if fooled else 0
        self._take_steps(of_survivors=True)
        threats = [own for own in usual_threats(shape) if own.name in self.changes.ceilings]
        check = self.plan["check"]
        audit = Audit(
            self.given.name, self.changes, threats, fooled, check,
            [*audit_findings(check, self.changes), *self.findings], self.allowance,
            self.effort.seconds, folder.path if folder else None, [],
        )  # fmt: skip
        if folder and folder.finished:
            seconds, notes = folder.record()["summary"]["seconds"], folder.read_back_notes()
            audit = replace(audit, seconds=seconds, notes=notes)
            folder.update(summary=audit.summary())
        elif folder:
            self._save_plan()
            save_audit(audit, folder, **self._description())
        return audit

    def _take_steps(self, of_survivors: bool) -> None:
        ceilings = [step.entry.method.threat for step in self.steps if not step.entry.last]
        for number, step in enumerate(self.steps, 1):
            if step.entry.last == of_survivors and (turn := self._turn(number, step)):
                trial = self.runner.run(turn)
                self.changes.add_latest(self._originals, list(dict.fromkeys(ceilings)))
                if self.folder and trial.result:
                    self.folder.knows_model = True

    def _fooling_images(self) -> Fooled | None:
        """They are made for the commonest classes of the sample."""
        folder, sent = self.folder, self._fooling_sent
        room, top_ups = self.allowance - self._sent() + sent, folder.top_ups if folder else 0
        budget = int(min(fooling_budget(self.allowance), room, sent + self._in_time() / 8))
        if "fooling" not in self.plan and not (folder and folder.finished):
            self.plan["fooling"] = fooling_choices(self.changes.first, budget, self._has_gradients)
        if not (chosen := self.plan["fooling"]):
            return None
        if chosen.get("top_ups") != top_ups:
            chosen.update(budget=max(budget, chosen.get("budget", 0)), top_ups=top_ups)
            self._save_plan()
        return make_fooling_images(
            self.subject, chosen, room, self.selection.seed, self.engine, folder
        )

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
        self._cap = self.allowance - check["queries"]
        self.subject = Subject(
            model, lambda own: self.open_for(own, selection), engine, self._cap, None, [folder]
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
        checked = run_check(model, open_all, self.engine, most and most // 4)
        by_default = effort.max_queries is None and effort.minutes is None
        work = operations(model, checked.shape, self.engine) if by_default else None
        queries = checked.queries + (work is not None)
        summary = replace(checked, queries=queries).summary() | {"shape": list(checked.shape)}
        self.plan |= {"check": summary, "operations": work}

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
            seed=self.selection.seed + entry.last, max_queries=max(self._cap - self._fooling_sent, 1),
            surrogate_passes=SURROGATE_PASSES,
        )  # fmt: skip
        done = min(self._sent() / self.allowance, 1)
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
        if not (budget := self._budget(turn, places, share)):
            return None
        span = done, min(done + budget * len(places) / self.allowance, 1)
        return turn._replace(settings=replace(settings, budget=budget), span=span)

    def _usual_pixels(self, step: Step) -> int:
        """As many as have been enough for half of the images."""
        most, changes = int(step.entry.method.threat.bound), self.changes
        if "pixels" not in self.plan:
            least = (
                changes.distance["pixel"][changes.attacked].tolist() if changes.whole_runs else []
            )
            usual = median_low(least or [most])
            self.plan["pixels"] = int(min(max(usual, FEWEST_PIXELS), most))
        return self.plan["pixels"]

    def _weight(self, step: Step) -> float:
        """A survivor is worth more the nearer its least change is to the bound."""
        threat = step.entry.method.threat
        least = self.changes.distance[threat.name][self.changes.survivors(threat)]
        return step.weight * float((threat.bound / least).clamp(min=LEAST_CLOSENESS).sum())

    def _budget(self, turn: Turn, places: list[int], share: float) -> int:
        """For each of these images, from a share of what is left. 0 leaves the step out."""
        top_ups = self.folder.top_ups if self.folder else 0
        earlier = self.plan.setdefault("steps", {}).get(turn.part)
        if earlier and earlier["top_ups"] == top_ups:
            return earlier["budget"]
        if self.folder and self.folder.finished:
            return 0
        before = earlier["budget"] if earlier else 0
        old = len(set(places) & set(earlier["images"])) if earlier else 0
        spare = min(SPARE_SHARE * self.allowance, MOST_SPARE)
        left = max(self.allowance - self._sent() - spare, 0)
        # A gradient search cannot go on from its answers, so it is worth a fresh start or nothing.
        paid = old * before * (turn.entry.sees != "gradients")
        budget = (share * min(left, self._in_time()) + paid) / max(len(places), 1)
        most = max(THOROUGH_BUDGET, 2 * self.allowance / len(self.subject.source))
        in_time = before + share * self.effort.seconds_left / SECONDS_PER_GENERATION if share else 0
        budget = int(min(budget, most, in_time))
        if budget < LEAST_BUDGET and places and LEAST_BUDGET * len(places) <= left:
            budget = LEAST_BUDGET
        if not places or budget < LEAST_BUDGET or (not paid and budget < 1.5 * before):
            budget = before
        if budget := max(budget, before):
            self.plan["steps"][turn.part] = {"top_ups": top_ups, "budget": budget, "images": places}
            self._save_plan()
        return budget

    def _in_time(self) -> float:
        """The queries that the minutes have left, at the pace so far."""
        if self.effort.minutes is None:
            return math.inf
        began, sent = self._clock
        pace = (self._sent() - sent) / (time.perf_counter() - began)
        return self.effort.seconds_left * (pace or self.allowance / (120 * self.effort.minutes))

    def _sent(self) -> int:
        attacks = self.runner.sent(after=self.runner.latest)
        return self.plan["check"]["queries"] + self._fooling_sent + attacks

    def _save_plan(self) -> None:
        if self.folder:
            self.plan["seconds"] = self.effort.seconds
            self.folder.describe(plan=self.plan)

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
