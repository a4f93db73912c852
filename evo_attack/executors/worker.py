"""What runs on a Dask worker. It shares no disk with the run, so all else travels as messages."""

import math
import pickle
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import torch

from evo_attack.errors import EvoAttackError, InputError, described, import_extra
from evo_attack.executors.jobs import Job, JobContext, perform
from evo_attack.models.loading import load_model
from evo_attack.models.model import Model
from evo_attack.models.session import Session, open_session
from evo_attack.oracle.statistics import Recorder
from evo_attack.settings import EngineSettings, ServerSettings
from evo_attack.storage.folder import CHECKPOINTS, RunFolder
from evo_attack.storage.identity import network_checksum
from evo_attack.storage.journal import Journal

distributed = import_extra("distributed", "dask")
CHANNEL_TIMEOUT = 5
"""Seconds. A job whose channel has been closed is no longer wanted, and must free its worker."""
COUNT_INTERVAL = 0.1
"""Seconds between a local model's counts, each of which is a round trip to the scheduler."""


@dataclass(frozen=True)
class ModelRecipe:
    """How a worker gets a model. Its spec may hold credentials, so Dask never prints it."""

    token: str
    checksum: int | str
    spec: str | None = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    pickled: bytes = field(repr=False)

    @classmethod
    def of(cls, model: Model, workers: int) -> ModelRecipe:
        import cloudpickle

        options = dict(model.options)
        if model.learning_cost:
            options["class_names"] = model.class_names
        if model.remote:
            options["rate"] = options.get("rate", ServerSettings().rate) / workers
        try:
            pickled = b"" if model.spec else cloudpickle.dumps(model)
        except Exception as error:
            raise InputError(
                f"{model.name} cannot be sent to the workers ({described(error)}). Name it by "
                "a spec."
            ) from error
        checksum = network_checksum(model)
        return cls(f"{model.token}-{checksum}-{workers}", checksum, model.spec, options, pickled)

    def load(self) -> Model:
        if self.spec is None:
            return pickle.loads(self.pickled)
        if network_checksum(model := load_model(self.spec, **self.options)) != self.checksum:
            raise InputError(
                f"{model.name} has other weights on a worker than here. If you changed it after "
                "loading it, pass its network; otherwise give all machines the same files."
            )
        return model


@dataclass(frozen=True)
class Recipe:
    """What a worker keeps ready from job to job."""

    model: ModelRecipe
    surrogates: tuple[ModelRecipe, ...]
    engine: EngineSettings

    @property
    def token(self) -> str:
        models = [recipe.token for recipe in (self.model, *self.surrogates)]
        return f"{models}-{self.engine.device}-{self.engine.compile}"


@dataclass(frozen=True)
class JournalCopy:
    """A job's journal, with its saved segments by file name."""

    key: str
    keeps_answers: bool
    files: dict[str, bytes] = field(repr=False)


class _Host:
    """A worker process's one open model. Jobs take turns, since they seed the global generators."""

    lock, stack, token = Lock(), ExitStack(), ""
    session: Session
    surrogates: list[Model]

    @classmethod
    def prepare(cls, recipe: Recipe) -> None:
        if cls.token == recipe.token:
            return
        cls.stack.close()
        cls.token = ""
        model, cls.surrogates = recipe.model.load(), [own.load() for own in recipe.surrogates]
        device, name = recipe.engine.device, distributed.get_worker().name
        if device in (None, "cuda") and torch.cuda.device_count() > 1 and isinstance(name, int):
            device = f"cuda:{name % torch.cuda.device_count()}"
        cls.session = cls.stack.enter_context(open_session(model, device, recipe.engine.compile))
        cls.token = recipe.token


class _SharedCount(Recorder):
    """Kept on the scheduler, so that a job rerun after its worker died knows what was spent."""

    interval, _published = 0.0, -math.inf

    def __init__(self, channel: str) -> None:
        self._variable = distributed.Variable(channel)
        self.sent = self._variable.get(timeout=CHANNEL_TIMEOUT)

    def count(self, sent: int) -> None:
        self.sent = sent
        if time.monotonic() - self._published >= self.interval:
            self.publish()

    def publish(self) -> None:
        self._variable.set(self.sent)
        self._published = time.monotonic()


class _MirroredJournal(_SharedCount, Journal):
    """A journal in a scratch folder, whose checkpoints are all sent on to the run's own."""

    def __init__(self, channel: str, copy: JournalCopy, scratch: RunFolder) -> None:
        for name, content in copy.files.items():
            scratch.new_file(f"{CHECKPOINTS}/{name}").write_bytes(content)
        Journal.__init__(self, scratch, copy.key, copy.keeps_answers)
        _SharedCount.__init__(self, channel)
        self._queue, self._place_of_files = distributed.Queue(channel), scratch.file(CHECKPOINTS)
        self._mirrored = self._versions()

    def publish(self) -> None:
        """After the count, the files that have changed, and None for those that are gone."""
        super().publish()
        before, now = self._mirrored, self._versions()
        changed = [name for name in now if now[name] != before.get(name)]
        files = [(name, (self._place_of_files / name).read_bytes()) for name in changed]
        if changes := [*files, *((name, None) for name in before.keys() - now.keys())]:
            self._queue.put(changes)
        self._mirrored = now

    def _versions(self) -> dict[str, int]:
        paths = self._place_of_files.glob("*.safetensors")
        return {path.name: path.stat().st_mtime_ns for path in paths}


def run_job(
    recipe: Recipe,
    job: Job,
    channel: str,
    journal: JournalCopy | None,
) -> tuple[Any, list[str]]:
    """The result and the warnings. A known error is the result, or Dask would log its traceback."""
    heard: list[str] = []
    recorder: _SharedCount
    with ExitStack() as stack:
        if journal:
            scratch = RunFolder(stack.enter_context(TemporaryDirectory()))
            recorder = _MirroredJournal(channel, journal, scratch)
        else:
            recorder = _SharedCount(channel)
        stack.callback(recorder.publish)
        try:
            with _Host.lock, torch.no_grad():
                _Host.prepare(recipe)
                recorder.interval = 0 if _Host.session.model.remote else COUNT_INTERVAL
                context = JobContext(_Host.session, recorder, heard.append, None, _Host.surrogates)
                return perform(job, context), heard
        except EvoAttackError as error:
            return error, heard
