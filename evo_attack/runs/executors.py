"""Where work runs: in this process, or on Dask workers, behind one interface."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from evo_attack.errors import EvoAttackWarning, InputError, ModelError
from evo_attack.models.model import Model
from evo_attack.models.session import Session, open_session
from evo_attack.recorder import Recorder
from evo_attack.runs.folder import RunFolder
from evo_attack.runs.journal import Journal
from evo_attack.settings import EngineSettings


def warn(message: str) -> None:
    warnings.warn(message, EvoAttackWarning, stacklevel=2)


@dataclass(frozen=True)
class Bench:
    """What a piece of work finds where it runs. `report` takes its share done and its successes."""

    session: Session
    recorder: Recorder
    warn: Callable[[str], None] = warn
    report: Callable[[float, int], None] | None = None
    folder: RunFolder | None = None


@dataclass(frozen=True)
class Job:
    """`work(bench, task)`. Wherever it runs, its count and checkpoints come to this recorder."""

    work: Callable[[Bench, Any], Any]
    task: Any
    recorder: Recorder
    report: Callable[[float, int], None] | None = None
    folder: RunFolder | None = None


class Executor(ABC):
    """Runs up to `slots` jobs at once, each on a `device` of the same type."""

    device: torch.device
    slots = 1

    @abstractmethod
    def start(self, job: Job) -> Callable[[], Any]:
        """Begin a job. The function returned waits for its result."""


class InProcess(Executor):
    def __init__(self, session: Session) -> None:
        self.session, self.device = session, session.device

    def start(self, job: Job) -> Callable[[], Any]:
        bench = Bench(self.session, job.recorder, warn, job.report, job.folder)
        return partial(perform, job.work, bench, job.task)


def perform(work: Callable[[Bench, Any], Any], bench: Bench, task: Any) -> Any:
    """Do the work, and save the answers that it has paid for if it is cut short."""
    try:
        return work(bench, task)
    except BaseException as error:
        # Bad input will be put right, which makes it another run.
        if isinstance(error, ModelError) or not isinstance(error, InputError | OSError):
            bench.recorder.flush()
        raise


def recorder_for(folder: RunFolder | None, key: str, answers: bool = True) -> Recorder:
    """Work that needs gradients cannot be replayed from `answers`, and keeps only its count."""
    return Journal(folder, key, answers) if folder else Recorder()


@contextmanager
def open_executor(model: Model, engine: EngineSettings) -> Iterator[Executor]:
    if engine.workers is None and engine.scheduler is None:
        with open_session(model, engine.device, engine.compile) as session:
            yield InProcess(session)
    else:
        from evo_attack.runs.cluster import open_cluster  # which needs the extra

        with open_cluster(model, engine) as executor:
            yield executor


@contextmanager
def shared_workers(engine: EngineSettings) -> Iterator[EngineSettings]:
    """Start local workers once, for several runs."""
    if engine.workers is None:
        yield engine
    else:
        from evo_attack.runs.cluster import local_scheduler

        with local_scheduler(engine) as shared:
            yield shared
