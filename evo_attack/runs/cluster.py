"""Jobs on Dask. Images travel with their job and results come back, so no disk is shared."""

import logging
import pickle
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any

import torch

from evo_attack.errors import EvoAttackError, InputError, ModelError, described
from evo_attack.extras import import_extra
from evo_attack.models.loading import load_model
from evo_attack.models.model import Model
from evo_attack.models.session import Session, open_session
from evo_attack.recorder import Recorder
from evo_attack.runs.executors import Bench, Executor, Job, warn
from evo_attack.runs.fingerprints import network_checksum
from evo_attack.settings import EngineSettings, ServerSettings

distributed = import_extra("distributed", "dask")


@dataclass(frozen=True)
class _Recipe:
    """How a worker gets the model. Its spec may hold credentials, so Dask never prints it."""

    token: str
    checksum: int | str
    engine: EngineSettings
    spec: str | None = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    pickled: bytes = field(repr=False)


class _Host:
    """A worker process's one open model. Jobs take turns, since they seed the global generators."""

    lock, stack, token = Lock(), ExitStack(), ""
    session: Session

    @classmethod
    def session_for(cls, recipe: _Recipe) -> Session:
        if cls.token != recipe.token:
            cls.stack.close()
            cls.token = ""
            model = (
                load_model(recipe.spec, **recipe.options)
                if recipe.spec
                else pickle.loads(recipe.pickled)
            )
            if recipe.spec and network_checksum(model) != recipe.checksum:
                raise InputError(
                    f"{model.name} has other weights on a worker than here. If you changed it "
                    "after loading it, pass its network; otherwise give all machines the "
                    "same files."
                )
            device, name = recipe.engine.device, distributed.get_worker().name
            if device in (None, "cuda") and torch.cuda.device_count() > 1 and isinstance(name, int):
                device = f"cuda:{name % torch.cuda.device_count()}"
            cls.session = cls.stack.enter_context(
                open_session(model, device, recipe.engine.compile)
            )
            cls.token = recipe.token
        return cls.session


class _SharedCount(Recorder):
    """Kept on the scheduler, so that a job rerun after its worker died knows what was spent."""

    def __init__(self, name: str) -> None:
        self._variable = distributed.Variable(name)
        self.sent = self._variable.get()

    def count(self, sent: int) -> None:
        self.sent = sent
        self._variable.set(sent)


def _on_worker(recipe: _Recipe, work: Callable[[Bench, Any], Any], task: Any, counter: str) -> Any:
    """Known errors come back as values, so that Dask does not log them with a traceback."""
    heard: list[str] = []
    recorder = _SharedCount(counter)
    try:
        with _Host.lock, torch.no_grad():
            bench = Bench(_Host.session_for(recipe), recorder, heard.append)
            return work(bench, task), heard, recorder.first
    except EvoAttackError as error:
        return error, heard, recorder.first


def _device_type(bench: Bench, _: None) -> str:
    return bench.session.device.type


class OnDask(Executor):
    def __init__(self, client: Any, model: Model, engine: EngineSettings) -> None:
        import cloudpickle

        self._client, self.slots = client, len(client.nthreads())
        options = dict(model.options)
        if model.remote:
            options["rate"] = options.get("rate", ServerSettings().rate) / self.slots
        try:
            pickled = b"" if model.spec else cloudpickle.dumps(model)
        except Exception as error:
            raise InputError(
                f"{model.name} cannot be sent to the workers ({described(error)}). Name it by "
                "a spec."
            ) from error
        checksum = network_checksum(model)
        token = f"{model.token}-{checksum}-{engine.device}-{engine.compile}-{self.slots}"
        self._recipe = _Recipe(token, checksum, engine, model.spec, options, pickled)
        self._running: dict[Any, tuple[Job, Any]] = {}
        self.device = torch.device(self.start(Job(_device_type, None, Recorder()))())

    def start(self, job: Job) -> Callable[[], Any]:
        counter = distributed.Variable(f"sent-{uuid.uuid4().hex}", self._client)
        counter.set(job.recorder.sent)
        with _large_messages_allowed():
            future = self._client.submit(
                _on_worker, self._recipe, job.work, job.task, counter.name, pure=False
            )
        self._running[future] = job, counter

        def wait() -> Any:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=1)
                self.take_counts()
            self.take_counts()
            self._running.pop(future)[1].delete()
            try:
                result, heard, first = future.result()
            except (distributed.KilledWorker, distributed.CancelledError) as error:
                raise ModelError(
                    f"The workers did not finish their job ({described(error)})."
                ) from None
            if first:
                job.recorder.record(*first)
            for message in heard:
                warn(message)
            if isinstance(result, EvoAttackError):
                raise result
            return result

        return wait

    def take_counts(self) -> None:
        for job, counter in self._running.values():
            job.recorder.count(counter.get())
            if job.report:
                job.report(0, 0)


@contextmanager
def _large_messages_allowed() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


@contextmanager
def local_scheduler(engine: EngineSettings) -> Iterator[EngineSettings]:
    """Worker processes on this machine, reachable from it alone."""
    assert engine.workers is not None
    threads = str(max(1, torch.get_num_threads() // engine.workers))
    cluster = distributed.LocalCluster(
        n_workers=engine.workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
        env={"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
    )
    with cluster:
        yield replace(engine, workers=None, scheduler=cluster.scheduler_address)


@contextmanager
def open_cluster(model: Model, engine: EngineSettings) -> Iterator[OnDask]:
    with ExitStack() as stack:
        if engine.workers is not None:
            engine = stack.enter_context(local_scheduler(engine))
        try:
            client = stack.enter_context(distributed.Client(engine.scheduler, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach the scheduler {engine.scheduler}: {error}") from error
        while not client.nthreads():  # a batch system may take its time
            time.sleep(0.5)
        executor = OnDask(client, model, engine)
        try:
            yield executor
        finally:
            with suppress(Exception):
                executor.take_counts()
