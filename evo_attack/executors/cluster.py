"""Jobs on Dask. Images travel with their job and results come back, so no disk is shared."""

import logging
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from evo_attack.errors import EvoAttackError, InputError, ModelError, described, warn
from evo_attack.executors.jobs import Executor, Job, Report
from evo_attack.executors.worker import JournalCopy, ModelRecipe, Recipe, distributed, run_job
from evo_attack.models.model import Model
from evo_attack.oracle.statistics import Recorder
from evo_attack.settings import EngineSettings
from evo_attack.storage.folder import CHECKPOINTS, PROBES, replace_file
from evo_attack.storage.journal import Journal

LONGEST_WAIT_FOR_WORKERS = 120.0
"""Seconds, once every worker has gone."""


class _Channel:
    """What a running job sends home through the scheduler: its count, and its checkpoints."""

    def __init__(self, recorder: Recorder, report: Report | None, client: Any) -> None:
        self.recorder, self.report = recorder, report
        self.name = f"evo-attack-{uuid.uuid4().hex}"
        self._count = distributed.Variable(self.name, client)
        self._count.set(recorder.sent)
        self._files = distributed.Queue(self.name, client)

    def receive(self) -> None:
        # Files first, so that the count covers every answer in them.
        recorder, messages = self.recorder, self._files.get(batch=True)
        recorder.count(self._count.get())
        for name, content in chain.from_iterable(messages):
            assert isinstance(recorder, Journal)
            path = recorder.folder.file(f"{CHECKPOINTS}/{name}")
            if content is None:
                path.unlink(missing_ok=True)
            elif not (path.stem == PROBES and path.exists()):
                replace_file(path, content)

    def close(self) -> None:
        self._count.delete()
        self._files.close()


class OnDask(Executor):
    def __init__(
        self, client: Any, model: Model, engine: EngineSettings, surrogates: Sequence[Model]
    ) -> None:
        self._client, self.slots = client, len(client.nthreads())
        first, *others = (ModelRecipe.of(own, self.slots) for own in (model, *surrogates))
        self._recipe = Recipe(first, tuple(others), engine)
        self._channels: list[_Channel] = []
        self.device = torch.device(self.call(lambda session, _: session.device.type, Recorder()))

    def start(
        self, job: Job, recorder: Recorder, report: Report | None = None
    ) -> Callable[[], Any]:
        channel, journal = _Channel(recorder, report, self._client), None
        if isinstance(recorder, Journal):
            files = {path.name: path.read_bytes() for path in recorder.segments()}
            journal = JournalCopy(recorder.key, recorder.keeps_answers, files)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            future = self._client.submit(
                run_job, self._recipe, job, channel.name, journal, pure=False
            )
        self._channels.append(channel)

        def wait() -> Any:
            try:
                result, heard = self._result_of(future)
            except (distributed.KilledWorker, distributed.CancelledError) as error:
                reason = described(error)
                raise ModelError(f"The workers did not finish their job ({reason}).") from None
            finally:
                # Dask would compute a kept result again if the worker that holds it died.
                future.release()
            self.listen()
            self._channels.remove(channel)
            channel.close()
            for message in heard:
                warn(message)
            if isinstance(result, EvoAttackError):
                raise result
            return result

        return wait

    def _result_of(self, future: Any) -> Any:
        """Its channel stays open until the result is here, since the job may yet run again."""
        last_seen = time.monotonic()
        while True:
            with suppress(TimeoutError):
                future.exception(timeout=1)
                return future.result(timeout=LONGEST_WAIT_FOR_WORKERS)
            self.listen()
            if self._client.nthreads():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > LONGEST_WAIT_FOR_WORKERS:
                raise ModelError("All the workers have died, and none has taken their place.")

    def listen(self) -> None:
        for channel in self._channels:
            channel.receive()
        for channel in self._channels:
            if channel.report:
                channel.report(0, 0)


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
def open_cluster(
    model: Model, engine: EngineSettings, surrogates: Sequence[Model]
) -> Iterator[OnDask]:
    with ExitStack() as stack:
        if engine.workers is not None:
            engine = stack.enter_context(local_scheduler(engine))
        try:
            client = stack.enter_context(distributed.Client(engine.scheduler, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach the scheduler {engine.scheduler}: {error}") from error
        while not client.nthreads():  # a batch system may take its time
            time.sleep(0.5)
        executor = OnDask(client, model, engine, surrogates)
        try:
            yield executor
        finally:
            with suppress(Exception):
                executor.listen()
