"""A job, what it finds where it runs, and the executor that runs it in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from evo_attack.errors import InputError, ModelError, warn
from evo_attack.models.model import Model
from evo_attack.models.session import Session
from evo_attack.oracle.statistics import Recorder

Report = Callable[[float, int], None]
"""Told a job's share done, and its successes."""


@dataclass(frozen=True)
class JobContext:
    """What a piece of work finds where it runs."""

    session: Session
    recorder: Recorder
    warn: Callable[[str], None] = warn
    report: Report | None = None
    surrogates: Sequence[Model] = ()


Job = Callable[[JobContext], Any]


class Executor(ABC):
    """Runs up to `slots` jobs at once, each on a `device` of the same type."""

    device: torch.device
    slots = 1

    @abstractmethod
    def start(
        self, job: Job, recorder: Recorder, report: Report | None = None
    ) -> Callable[[], Any]:
        """The function returned waits for the result. Counts and checkpoints go to `recorder`."""

    def call(self, function: Callable[[Session, Recorder], Any], recorder: Recorder) -> Any:
        return self.start(lambda context: function(context.session, context.recorder), recorder)()


class InProcess(Executor):
    def __init__(self, session: Session, surrogates: Sequence[Model] = ()) -> None:
        self.session, self.device, self._surrogates = session, session.device, surrogates

    def start(
        self, job: Job, recorder: Recorder, report: Report | None = None
    ) -> Callable[[], Any]:
        context = JobContext(self.session, recorder, warn, report, self._surrogates)
        return partial(perform, job, context)


def perform(job: Job, context: JobContext) -> Any:
    """Do the work, and save the answers that it has paid for if it is cut short."""
    try:
        return job(context)
    except BaseException as error:
        # Bad input will be put right, which makes it another run.
        if isinstance(error, ModelError) or not isinstance(error, InputError | OSError):
            context.recorder.flush()
        raise
