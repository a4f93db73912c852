"""Several methods and models on the same images. Each trial is an attack run of its own."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from evo_attack.data.source import ImageSource
from evo_attack.errors import EvoAttackWarning, InputError, Unsupported
from evo_attack.methods import UniversalPatch
from evo_attack.methods.line_up import Entry
from evo_attack.models.model import Model
from evo_attack.runs.attack import AttackRun
from evo_attack.runs.comparison import CUT_OFF, Comparison, Trial, worst_cases
from evo_attack.runs.findings import find_faults
from evo_attack.runs.folder import RunFolder, file_stem, run_folder
from evo_attack.runs.progress import OnProgress, Progress, announce
from evo_attack.settings import AttackSettings, EngineSettings


class CompareRun:
    def __init__(
        self,
        subjects: Sequence[tuple[Model, ImageSource]],
        entries: Sequence[Entry],
        target: Any,
        settings: AttackSettings,
        engine: EngineSettings,
        progress: OnProgress | None,
    ) -> None:
        if isinstance(target, str) and target == "all":
            raise InputError("A comparison takes one target per image, not 'all'.")
        for entry in entries:
            if isinstance(entry.method, UniversalPatch):
                raise InputError(
                    "A universal patch is judged on other images, so it cannot be compared."
                )
            for _, source in subjects:
                entry.method.check_shape(source.shape)
        self.subjects, self.entries, self.target = subjects, entries, target
        self.settings, self.engine, self.progress = settings, engine, progress
        self.trials: list[Trial] = []
        self.sent = 0

    def run(self, folder: RunFolder | None, given: dict[str, Any]) -> Comparison:
        """`given` is what else the record needs for the run to be repeated."""
        began, names = time.perf_counter(), [model.name for model, _ in self.subjects]
        if folder:
            line_up = [[entry.method.describe(), entry.labels_only] for entry in self.entries]
            folder.begin(
                comparison={"models": names, "methods": line_up}, settings=asdict(self.settings)
            )
        for number, (model, source) in enumerate(self.subjects, 1):
            name = f"{model.name} ({number})" if names.count(model.name) > 1 else model.name
            if model.remote:
                asking = sum(entry.sees != "gradients" for entry in self.entries)
                announce(
                    model, self.settings.max_queries, asking * len(source) * self.settings.budget
                )
            with warnings.catch_warnings():
                for entry in self.entries:
                    self.trials.append(self._try(name, model, source, entry, folder))
                    if self.trials[-1].result:  # every trial would repeat the first one's warning
                        warnings.simplefilter("ignore", EvoAttackWarning)
        if not any(trial.result for trial in self.trials):
            raise InputError(f"No method could run. {self.trials[0].skipped}")
        comparison = Comparison(
            self.trials, find_faults(self.trials), self.settings.budget,
            time.perf_counter() - began, folder.path if folder else None,
        )  # fmt: skip
        if folder:
            self._save(comparison, folder, given)
        return comparison

    def _try(
        self, name: str, model: Model, source: ImageSource, entry: Entry, folder: RunFolder | None
    ) -> Trial:
        settings, place = self.settings, len(self.trials)
        if entry.labels_only:
            settings = replace(settings, access="label", confidence=None)
        if settings.max_queries is not None:
            if self.sent >= settings.max_queries:
                return Trial(name, entry, skipped=CUT_OFF)
            settings = replace(settings, max_queries=settings.max_queries - self.sent)
        total = len(self.subjects) * len(self.entries)
        title = f"{entry.title}, {entry.method.threat}"

        def report(now: Progress) -> None:
            if self.progress:
                self.progress(Progress((place + now.fraction) / total, f"{title}: {now.status}"))

        stem = file_stem(f"{title} {entry.sees}").lower()
        path = folder.path / f"{place + 1:02d}-{stem}" if folder else None
        run = None
        try:
            run = AttackRun(model, source, entry.method, self.target, settings, self.engine, report)
            with run_folder(path, "attack") as own_folder:
                return Trial(name, entry, run.run(own_folder, None))
        except Unsupported as error:
            return Trial(name, entry, skipped=str(error))
        finally:
            self.sent += run.sent if run else 0

    def _save(self, comparison: Comparison, folder: RunFolder, given: dict[str, Any]) -> None:
        summary = comparison.summary()
        folder.write_rows(
            {key: value for key, value in trial.items() if key != "success_interval"}
            for trial in summary["trials"]
        )
        folder.write_rows(
            (
                {
                    "model": case.first.model,
                    "threat": case.first.entry.method.threat,
                    "index": index,
                    "correct": int(correct),
                    "fooled_by": "; ".join(
                        f"{trial.entry.title} with {trial.entry.sees}"
                        for trial in case.trials
                        if trial.result and trial.result.status[index] == "fooled"
                    ),
                }
                for case in worst_cases(self.trials)
                for index, correct in enumerate(case.results[0].correct.tolist())
            ),
            "worst-case.csv",
        )
        folder.update(
            models=[model.describe() for model, _ in self.subjects],
            images=self.subjects[0][1].describe(),
            settings=asdict(self.settings) | asdict(self.engine) | given,
            summary=summary,
        )
