"""Attack runs that are parts of a larger one, and share its folder and its `max_queries`."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from evo_attack.criteria import Criterion
from evo_attack.data.image_format import Shape
from evo_attack.errors import EvoAttackWarning, Unsupported
from evo_attack.executors.progress import OnProgress, Progress
from evo_attack.methods.suites import Entry
from evo_attack.models.model import Model
from evo_attack.results.base import Note
from evo_attack.results.comparison import CUT_OFF, Trial
from evo_attack.settings import AttackSettings, EngineSettings
from evo_attack.storage.attack_store import sent_so_far
from evo_attack.storage.folder import PROBES, RunFolder, file_stem, run_folder
from evo_attack.storage.probes import load_probes
from evo_attack.tasks.attack import AttackRun
from evo_attack.tasks.class_learning import Subject
from evo_attack.tasks.starts import open_starts

MakeRun = Callable[..., AttackRun]


class Turn(NamedTuple):
    """A trial to run. Its `number` names its folder, so it must be the same after a top-up.

    Attributes:
        span: The shares of the whole run that are done before it and after it.
    """

    number: int
    model: str
    subject: Subject
    entry: Entry
    settings: AttackSettings
    span: tuple[float, float]
    make_run: MakeRun = AttackRun

    @property
    def part(self) -> str:
        sees = "last" if self.entry.last else self.entry.sees
        stem = file_stem(f"{self.entry.name}, {self.entry.method.threat} {sees}").lower()
        return f"{self.number:02d}-{stem}"


class TrialRunner:
    """Runs them one after another.

    Attributes:
        surrogates: By the shape of the images.
        latest: The number of the turn that was taken last.
    """

    def __init__(
        self,
        subjects: Sequence[Subject],
        criterion: Criterion,
        mask: Any,
        starts: Any,
        engine: EngineSettings,
        progress: OnProgress | None,
        folder: RunFolder | None,
    ) -> None:
        self.subjects, self.criterion, self.mask = subjects, criterion, mask
        self.engine, self.progress, self.folder = engine, progress, folder
        self.starts = {subject: open_starts(starts, subject.model) for subject in subjects}
        self.surrogates: dict[Shape, list[Model]] = {}
        self.trials: list[Trial] = []
        self.latest = 0
        self._sent_earlier: dict[str, int] = {}
        self.needs_python, self._paid = False, set[Subject]()
        # By part: why it was skipped, and what finding that out has cost.
        self._skipped: dict[str, tuple[str, int]] = (
            folder.record().get("skipped", {}) if folder else {}
        )

    def has_begun(self, turn: Turn) -> bool:
        return self.folder is not None and self.folder.file(f"{turn.part}/run.json").exists()

    def sent_by(self, part: str) -> int:
        """What that folder has paid for so far."""
        return sent_so_far(RunFolder(self.folder.path / part)) if self.folder else 0

    def run(self, turn: Turn) -> Trial:
        with warnings.catch_warnings():
            # Every trial would repeat the warning of the model's first.
            if any(trial.result for trial in self.trials if trial.model == turn.model):
                warnings.simplefilter("ignore", EvoAttackWarning)
            turn.subject.room = self._left(turn)
            trial = turn.subject.attempt(partial(self._try, turn), own_folders=False)
        self.trials.append(self._titled(trial))
        self.latest = turn.number
        self._paid |= {turn.subject} if trial.sent else set()
        return self.trials[-1]

    def require_same_model(self, turns: Iterable[Turn]) -> None:
        """By the first of one model's turns that has a folder."""
        if self.folder and (turn := next(filter(self.has_begun, turns), None)):
            part, most = RunFolder(self.folder.file(turn.part)), turn.settings.max_queries
            part.within, spent = self.folder, load_probes(part, PROBES)[1].get("spent", 0)
            run = self._run_of(turn, turn.subject.model, None)
            run.require_same_model(part, most and most - self.sent() + spent)
            self._sent_earlier.pop(turn.part, None)

    def sent(self, after: int = 0) -> int:
        """By the trials so far, and on resuming by those that are numbered `after` this."""

        def is_later(part: str) -> bool:
            return int(part.partition("-")[0]) > after

        sent = sum(trial.sent for trial in self.trials)
        sent += sum(count for part, (_, count) in self._skipped.items() if is_later(part))
        for record in self.folder.path.glob("[0-9]*-*/run.json") if self.folder else ():
            if is_later(part := record.parent.name):
                if part not in self._sent_earlier:  # which stays true until its turn
                    self._sent_earlier[part] = self.sent_by(part)
                sent += self._sent_earlier[part]
        return sent

    def _try(self, turn: Turn, model: Model) -> Trial:
        folder, subject, entry = self.folder, turn.subject, turn.entry
        trial, saved = Trial(turn.model, entry), self.has_begun(turn)
        finished = folder is not None and folder.finished
        reason, wasted = self._skipped.get(turn.part, (None, 0))
        # Until some trial has shown that the model is the same, a top-up begins no new one.
        settled = folder is not None and (
            (folder.raised and not saved) or (finished and not _had_a_run(folder, len(self.trials)))
        )
        if reason and settled:
            sent = wasted + self.sent_by(turn.part)
            return replace(trial, skipped=Note(reason, "unsupported"), sent=sent)
        if (left := self._left(turn)) is not None:
            left -= wasted
            owed = 0 if subject in self._paid else model.learning_cost
            if not saved and (left <= owed or finished):
                return replace(trial, skipped=CUT_OFF, sent=wasted + owed)
            turn = turn._replace(settings=replace(turn.settings, max_queries=max(left, 1)))
        if folder and finished and not saved and _had_a_run(folder, len(self.trials)):
            raise folder.lost_checkpoint()

        def report(now: Progress) -> None:
            if self.progress:
                start, end = turn.span
                status = f"{entry.title}, {entry.method.threat}: {now.status}"
                self.progress(Progress(start + now.fraction * (end - start), status))

        run = None
        try:
            run = self._run_of(turn, model, report)
            self.needs_python |= run.needs_python
            path = folder.path / turn.part if folder else None
            with run_folder(path, "attack", folder) as own_folder:
                return replace(trial, result=run.run(own_folder, None), sent=wasted + run.sent)
        except Unsupported as error:
            sent = wasted + (run.sent if run else 0)
            # A folder that had results before a top-up stays, and keeps its own count.
            self._skipped[turn.part] = str(error), wasted if self.has_begun(turn) else sent
            if folder:
                folder.update(skipped=self._skipped)
            return replace(trial, skipped=Note(str(error), "unsupported"), sent=sent)

    def _run_of(self, turn: Turn, model: Model, progress: OnProgress | None) -> AttackRun:
        subject, entry, settings = turn.subject, turn.entry, turn.settings
        if entry.labels_only:
            settings = replace(settings, access="label", confidence=None)
        if not entry.with_surrogate:
            settings = replace(settings, surrogate_passes=None)
        run = turn.make_run(
            model, subject.source, entry.method, self.criterion, self.mask, settings, self.engine,
            progress, self.starts[subject],
            self.surrogates[subject.source.shape] if entry.with_surrogate else (),
        )  # fmt: skip
        run.shares_max_queries, run.paid_for_learning = True, subject in self._paid
        return run

    def _titled(self, trial: Trial) -> Trial:
        def key(own: Trial) -> tuple[str, ...]:
            return own.model, own.entry.title, own.sees, str(own.threat)

        twins = sum(key(earlier) == key(trial) for earlier in self.trials)
        return replace(trial, title=trial.entry.title + (f" #{twins + 1}" if twins else ""))

    def _left(self, turn: Turn) -> int | None:
        """What `max_queries` leaves it. Other subjects may owe for learning their classes."""
        if turn.settings.max_queries is None:
            return None
        others = {*self.subjects} - {turn.subject} - self._paid
        owed = sum(own.model.learning_cost for own in others)
        return turn.settings.max_queries - self.sent(turn.number) - owed


def _had_a_run(folder: RunFolder, place: int) -> bool:
    return folder.record()["summary"]["trials"][place]["run"] is not None
