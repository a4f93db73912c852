"""Several methods and models on the same images. Each trial is an attack run of its own."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, pairwise, product
from typing import Any

from evo_attack.criteria import Criterion, TargetClass
from evo_attack.errors import InputError
from evo_attack.executors.progress import OnProgress, announce
from evo_attack.methods.suites import Suite
from evo_attack.methods.with_gradients import UniversalPatch
from evo_attack.models.surrogates import load_surrogates
from evo_attack.results.base import rows_of
from evo_attack.results.comparison import Comparison, worst_cases
from evo_attack.results.findings import find_faults
from evo_attack.settings import AttackSettings, EngineSettings
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.identity import surrogate_identity
from evo_attack.storage.top_up import sample_of
from evo_attack.tasks.class_learning import Subject
from evo_attack.tasks.survivors import SurvivorsRun
from evo_attack.tasks.trials import TrialRunner, Turn


def told_apart(names: Sequence[str]) -> list[str]:
    return [f"{name} ({at})" if names.count(name) > 1 else name for at, name in enumerate(names, 1)]


class CompareRun:
    def __init__(
        self,
        subjects: Sequence[Subject],
        suite: Suite,
        criterion: Criterion,
        mask: Any,
        settings: AttackSettings,
        engine: EngineSettings,
        progress: OnProgress | None,
        folder: RunFolder | None = None,
        starts: Any = None,
        surrogate: Any = None,
    ) -> None:
        target = criterion.target if isinstance(criterion, TargetClass) else None
        if isinstance(target, str) and target == "all":
            raise InputError("A comparison takes one target per image, not 'all'.")
        for entry in suite.entries:
            if isinstance(entry.method, UniversalPatch):
                raise InputError(
                    "A universal patch is judged on other images, so it cannot be compared."
                )
            for subject in subjects:
                entry.method.check(subject.source.shape)
        self.subjects, self.suite, self.folder = subjects, suite, folder
        self.settings, self.engine = settings, engine
        self.runner = TrialRunner(subjects, criterion, mask, starts, engine, progress, folder)
        shapes = dict.fromkeys(subject.source.shape for subject in subjects)
        self.runner.surrogates = {shape: load_surrogates(surrogate, shape) for shape in shapes}

    def run(self, given: dict[str, Any]) -> Comparison:
        """`given` is what else the record needs for the run to be repeated."""
        began, folder, trials = time.perf_counter(), self.folder, self.runner.trials
        names = [subject.model.name for subject in self.subjects]
        if folder:
            self._begin(folder, names)
        turns = self._planned(told_apart(names))
        # The first model's check comes with its first trial, which then reopens the folder.
        for subject in self.subjects[1:] if folder and folder.raised else ():
            self.runner.require_same_model(turn for turn in turns if turn.subject is subject)
        for turn in self._needed(turns):
            self.runner.run(turn)
        if not any(trial.result for trial in trials):
            raise InputError(f"No method could run. {trials[0].skipped}")
        comparison = Comparison(
            trials, find_faults(trials), self.settings.budget,
            time.perf_counter() - began, folder.path if folder else None,
        )  # fmt: skip
        if folder and folder.finished:
            return folder.read_back(comparison)
        if folder:
            self._save(comparison, folder, given)
        return comparison

    def _begin(self, folder: RunFolder, names: list[str]) -> None:
        used, entries = chain.from_iterable(self.runner.surrogates.values()), self.suite.entries
        source = self.subjects[0].source
        folder.begin(
            ("budget", "max_queries", "last_budget", "count"),
            comparison={
                "models": names,
                "methods": [[entry.method.describe(), entry.labels_only] for entry in entries],
                "last_budget": self.suite.last_budget,
                "with_surrogate": [at for at, entry in enumerate(entries) if entry.with_surrogate],
            },
            settings=asdict(self.settings) | {"surrogate": list(map(surrogate_identity, used))},
            images={"count": len(source)},
        )
        if folder.raised:
            folder.require_room(self.settings.max_queries, self.runner.sent())
        folder.describe(sample=sample_of(source))

    def _planned(self, names: list[str]) -> list[Turn]:
        """The last searches come after all models' other methods, which need the queries more."""
        suite, models = self.suite, list(zip(names, self.subjects, strict=True))
        pairs = [*product(models, suite.entries), *product(models, suite.last)]
        spans = pairwise(place / len(pairs) for place in range(len(pairs) + 1))
        return [
            Turn(number, name, subject, entry, self.settings, next(spans))
            for number, ((name, subject), entry) in enumerate(pairs, 1)
        ]

    def _needed(self, turns: list[Turn]) -> Iterator[Turn]:
        suite = self.suite
        for place, turn in enumerate(turns):
            subject = turn.subject
            if turn.entry.last:
                yield from self._last_search(turn)
                continue
            if subject.model.remote and place % len(suite.entries) == 0:
                searches = suite.searches(self.settings.budget)
                each = sum(budget for method, budget in searches if not method.needs_gradients)
                announce(subject.model, self.settings.max_queries, each * len(subject.source))
            yield turn

    def _last_search(self, turn: Turn) -> Iterator[Turn]:
        """None if there are no survivors, or the model has shown that it cannot support it."""
        own = [trial for trial in self.runner.trials if trial.model == turn.model]
        if any(trial.entry == turn.entry._replace(last=False) and trial.skipped for trial in own):
            return
        # With the same seed it would begin by repeating the first search.
        settings = replace(
            turn.settings, budget=self.suite.last_budget, seed=turn.settings.seed + 1
        )
        for case in worst_cases(own):
            if str(case.first.threat) == str(turn.entry.method.threat) and (
                (left := case.survivors()).any() or self.runner.has_begun(turn)
            ):
                make_run = partial(SurvivorsRun, earlier=case.results[0], survivors=left)
                yield turn._replace(settings=settings, make_run=make_run)

    def _save(self, comparison: Comparison, folder: RunFolder, given: dict[str, Any]) -> None:
        trials, summary = comparison.trials, comparison.summary()
        folder.write_rows(rows_of(comparison.table()))
        used = next(trial.result.settings for trial in trials if trial.result)
        given = given | {key: used.get(key) for key in ("criterion", "mask", "starts")}
        given["surrogate"] = summary["surrogates"]
        lines = [line for case in worst_cases(trials) for line in case.by_image()]
        folder.write_rows(lines, "worst-case.csv")
        folder.update(
            models=[subject.model.describe() for subject in self.subjects],
            images=self.subjects[0].source.describe(),
            settings=asdict(self.settings) | asdict(self.engine) | given,
            summary=summary,
            needs_python=self.runner.needs_python,
            last_searches=[t.entry.method.describe() for t in trials if t.entry.last],
        )
