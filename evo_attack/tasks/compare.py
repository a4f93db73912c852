"""Several methods and models on the same images. Each trial is an attack run of its own."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, product
from typing import Any

from evo_attack.criteria import Criterion, TargetClass
from evo_attack.errors import EvoAttackWarning, InputError, Unsupported
from evo_attack.executors.progress import OnProgress, Progress, announce
from evo_attack.methods.suites import Entry, Suite
from evo_attack.methods.with_gradients import UniversalPatch
from evo_attack.models.model import Model
from evo_attack.models.surrogates import load_surrogates
from evo_attack.results.base import Note
from evo_attack.results.comparison import CUT_OFF, Comparison, Trial, worst_cases
from evo_attack.results.findings import find_faults
from evo_attack.settings import AttackSettings, EngineSettings
from evo_attack.storage.attack_store import sent_so_far
from evo_attack.storage.folder import RunFolder, file_stem, run_folder
from evo_attack.storage.identity import surrogate_identity
from evo_attack.tasks.attack import AttackRun
from evo_attack.tasks.class_learning import Subject
from evo_attack.tasks.last_search import LastSearchRun
from evo_attack.tasks.starts import open_starts

MakeRun = Callable[..., AttackRun]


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
        self.subjects, self.suite, self.criterion, self.mask = subjects, suite, criterion, mask
        self.starts = {subject: open_starts(starts, subject.model) for subject in subjects}
        self.needs_python = False
        shapes = dict.fromkeys(subject.source.shape for subject in subjects)
        self.surrogates = {shape: load_surrogates(surrogate, shape) for shape in shapes}
        self.settings, self.engine, self.progress = settings, engine, progress
        self.trials: list[Trial] = []
        self._paid = set[Subject]()
        # By part: why it was skipped, and what finding that out has cost.
        self._skipped: dict[str, tuple[str, int]] = {}

    def run(self, folder: RunFolder | None, given: dict[str, Any]) -> Comparison:
        """`given` is what else the record needs for the run to be repeated."""
        began, names = time.perf_counter(), [subject.model.name for subject in self.subjects]
        if folder:
            used = chain.from_iterable(self.surrogates.values())
            methods = [[entry.method.describe(), entry.labels_only] for entry in self.suite.entries]
            folder.begin(
                comparison={
                    "models": names,
                    "methods": methods,
                    "last_budget": self.suite.last_budget,
                    "with_surrogate": [
                        at for at, entry in enumerate(self.suite.entries) if entry.with_surrogate
                    ],
                },
                settings=asdict(self.settings) | {"surrogate": list(map(surrogate_identity, used))},
            )
            self._skipped = folder.record().get("skipped", {})
        names = [f"{n} ({at})" if names.count(n) > 1 else n for at, n in enumerate(names, 1)]
        for turn, (trial, subject, make_run) in enumerate(self._turns(names)):
            if make_run is None:
                continue
            with warnings.catch_warnings():
                # Every trial would repeat the warning of the model's first.
                if any(t.result for t in self.trials if t.model == trial.model):
                    warnings.simplefilter("ignore", EvoAttackWarning)
                subject.room = self._left(subject, folder)
                work = partial(
                    self._try, trial, subject, make_run, turn * self._share_of_each, folder
                )
                trial = subject.attempt(work, own_folders=False)
            self.trials.append(self._titled(trial))
            self._paid |= {subject} if trial.sent else set()
        if not any(trial.result for trial in self.trials):
            raise InputError(f"No method could run. {self.trials[0].skipped}")
        comparison = Comparison(
            self.trials, find_faults(self.trials), self.settings.budget,
            time.perf_counter() - began, folder.path if folder else None,
        )  # fmt: skip
        if folder and folder.finished:
            seconds, notes = folder.record()["summary"]["seconds"], folder.read_back_notes()
            comparison = replace(comparison, seconds=seconds, notes=notes)
            folder.update(summary=comparison.summary())
        elif folder:
            self._save(comparison, folder, given)
        return comparison

    @property
    def _share_of_each(self) -> float:
        return 1 / (len(self.subjects) * (len(self.suite.entries) + len(self.suite.last)))

    def _turns(self, names: list[str]) -> Iterator[tuple[Trial, Subject, MakeRun | None]]:
        """The last searches come after all models' other methods, which need the queries more."""
        for name, subject in zip(names, self.subjects, strict=True):
            if (model := subject.model).remote:
                asking = sum(entry.sees != "gradients" for entry in self.suite.entries)
                each = asking * self.settings.budget + len(self.suite.last) * self.suite.last_budget
                announce(model, self.settings.max_queries, each * len(subject.source))
            yield from ((Trial(name, entry), subject, AttackRun) for entry in self.suite.entries)
        for (name, subject), entry in product(
            zip(names, self.subjects, strict=True), self.suite.last
        ):
            yield Trial(name, entry), subject, self._last_search(name, entry)

    def _last_search(self, name: str, entry: Entry) -> MakeRun | None:
        """None if there are no survivors, or the model has shown that it cannot support it."""
        own, usual = [t for t in self.trials if t.model == name], entry._replace(last=False)
        if any(trial.entry == usual and trial.skipped for trial in own):
            return None
        for case in worst_cases(own):
            if (
                str(case.first.threat) == str(entry.method.threat)
                and (left := case.survivors()).any()
            ):
                return partial(LastSearchRun, earlier=case.results[0], survivors=left)
        return None

    def _try(
        self,
        trial: Trial,
        subject: Subject,
        make_run: MakeRun,
        done: float,
        folder: RunFolder | None,
        model: Model,
    ) -> Trial:
        settings, place = self.settings, len(self.trials)
        entry, source = trial.entry, subject.source
        sees = "last" if entry.last else entry.sees
        stem = file_stem(f"{entry.name}, {entry.method.threat} {sees}").lower()
        part = f"{place + 1:02d}-{stem}"
        saved = folder is not None and folder.file(f"{part}/run.json").exists()
        reason, wasted = self._skipped.get(part, (None, 0))
        if folder and folder.finished and reason and not saved:
            return replace(trial, skipped=Note(reason, "unsupported"), sent=wasted)
        if entry.labels_only:
            settings = replace(settings, access="label", confidence=None)
        if not entry.with_surrogate:
            settings = replace(settings, surrogate_passes=None)
        if entry.last:  # with the same seed it would begin by repeating the first search
            settings = replace(settings, budget=self.suite.last_budget, seed=settings.seed + 1)
        if (left := self._left(subject, folder)) is not None:
            left -= wasted
            owed = 0 if subject in self._paid else model.learning_cost
            if not saved and (left <= owed or (folder and folder.finished)):
                return replace(trial, skipped=CUT_OFF, sent=wasted + owed)
            settings = replace(settings, max_queries=max(left, 1))
        if folder and folder.finished and not saved and _had_a_run(folder, place):
            raise folder.lost_checkpoint()

        def report(now: Progress) -> None:
            if self.progress:
                status = f"{entry.title}, {entry.method.threat}: {now.status}"
                self.progress(Progress(done + now.fraction * self._share_of_each, status))

        run = None
        try:
            run = make_run(
                model,
                source,
                entry.method,
                self.criterion,
                self.mask,
                settings,
                self.engine,
                report,
                self.starts[subject],
                self.surrogates[source.shape] if entry.with_surrogate else (),
            )
            run.shares_max_queries, run.paid_for_learning = True, subject in self._paid
            self.needs_python |= run.needs_python
            with run_folder(folder.path / part if folder else None, "attack") as own_folder:
                return replace(trial, result=run.run(own_folder, None), sent=wasted + run.sent)
        except Unsupported as error:
            self._skipped[part] = str(error), wasted + (run.sent if run else 0)
            if folder:
                folder.update(skipped=self._skipped)
            return replace(
                trial, skipped=Note(str(error), "unsupported"), sent=self._skipped[part][1]
            )

    def _titled(self, trial: Trial) -> Trial:
        def key(own: Trial) -> tuple[str, ...]:
            return own.model, own.entry.title, own.sees, str(own.threat)

        twins = sum(key(earlier) == key(trial) for earlier in self.trials)
        return replace(trial, title=trial.entry.title + (f" #{twins + 1}" if twins else ""))

    def _left(self, subject: Subject, folder: RunFolder | None) -> int | None:
        """What `max_queries` leaves this subject. Others may owe for learning their classes."""
        if self.settings.max_queries is None:
            return None
        owed = sum(own.model.learning_cost for own in {*self.subjects} - {subject} - self._paid)
        spent = sum(trial.sent for trial in self.trials) + self._sent_later(folder)
        return self.settings.max_queries - spent - owed

    def _sent_later(self, folder: RunFolder | None) -> int:
        """On resuming: what the trials after this one have already taken of `max_queries`."""

        def is_later(part: str) -> bool:
            return int(part.partition("-")[0]) > len(self.trials) + 1

        sent = sum(count for part, (_, count) in self._skipped.items() if is_later(part))
        for record in folder.path.glob("[0-9]*-*/run.json") if folder else ():
            if is_later(record.parent.name):
                sent += sent_so_far(RunFolder(record.parent))
        return sent

    def _save(self, comparison: Comparison, folder: RunFolder, given: dict[str, Any]) -> None:
        table = comparison.table()
        folder.write_rows(
            dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)
        )
        used = next(trial.result.settings for trial in self.trials if trial.result)
        given = given | {key: used.get(key) for key in ("criterion", "mask", "starts")}
        given["surrogate"] = comparison.summary()["surrogates"]
        lines = [line for case in worst_cases(self.trials) for line in case.by_image()]
        folder.write_rows(lines, "worst-case.csv")
        folder.update(
            models=[subject.model.describe() for subject in self.subjects],
            images=self.subjects[0].source.describe(),
            settings=asdict(self.settings) | asdict(self.engine) | given,
            summary=comparison.summary(),
            needs_python=self.needs_python,
            last_searches=[t.entry.method.describe() for t in self.trials if t.entry.last],
        )


def _had_a_run(folder: RunFolder, place: int) -> bool:
    return folder.record()["summary"]["trials"][place]["run"] is not None
