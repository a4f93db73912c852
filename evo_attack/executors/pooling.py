"""Several jobs in one thread, whose small batches go to the model together.

Each job keeps its own oracle, counts and journal, and runs in a greenlet that pauses where it
would call the model. Its result is what it would be alone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from greenlet import greenlet
from torch import Tensor

from evo_attack.errors import ModelError, QueriesExhausted, warn
from evo_attack.executors.jobs import Executor, Job, JobContext, Report, perform
from evo_attack.models.backend import Resend
from evo_attack.models.session import Session
from evo_attack.oracle.statistics import Recorder
from evo_attack.randomness import private_global_generators, saved_global_generators


@dataclass
class _Request:
    """`alone`: a single image is how a job finds out whether answers depend on the batch."""

    images: Tensor
    batch_size: int
    resend: Resend
    alone: bool


class _PausingSession:
    """The session as a job sees it."""

    def __init__(self, session: Session, pool: greenlet) -> None:
        vars(self).update(_session=session, _pool=pool)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._session, name, value)

    def pieces(self, count: int) -> list[int]:
        return [count]  # it joins others' anyway

    def scores(self, images: Tensor, batch_size: int, resend: Resend, of_classes: bool) -> Tensor:
        if images.requires_grad or not of_classes:
            return self._session.scores(images, batch_size, resend, of_classes)
        # The thread has only one of each of these, and the other jobs change them.
        restore_generators, with_graph = saved_global_generators(), torch.is_grad_enabled()
        try:
            return self._pool.switch(_Request(images, batch_size, resend, len(images) == 1))
        finally:
            restore_generators()
            torch.set_grad_enabled(with_graph)


class _Pool(Executor):
    def __init__(self, session: Session, slots: int) -> None:
        self.session, self.device, self.slots = session, session.device, slots
        self.waiting: dict[greenlet, _Request] = {}
        self._results: dict[greenlet, Any] = {}
        self._most_that_fit = torch.inf

    def start(
        self, job: Job, recorder: Recorder, report: Report | None = None
    ) -> Callable[[], Any]:
        runner = greenlet(perform)
        session = cast(Session, _PausingSession(self.session, runner.parent))
        self._resume(runner, runner.switch, job, JobContext(session, recorder, warn, report))
        return partial(self._result, runner)

    def call(self, function: Callable[[Session, Recorder], Any], recorder: Recorder) -> Any:
        return function(self.session, recorder)

    def _result(self, runner: greenlet) -> Any:
        while runner not in self._results:
            self._answer(self._next_batch())
        return self._results.pop(runner)

    def _resume(self, runner: greenlet, how: Callable[..., Any], *arguments: Any) -> None:
        self.waiting.pop(runner, None)
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            outcome = how(*arguments)
        (self._results if runner.dead else self.waiting)[runner] = outcome

    def _next_batch(self) -> dict[greenlet, _Request]:
        """The request that has waited longest, and the others that fit whole beside it."""
        (runner, first), *others = self.waiting.items()
        batch = {runner: first}
        room = 0 if first.alone else min(first.batch_size, self._most_that_fit) - len(first.images)
        for runner, request in others:
            if not request.alone and len(request.images) <= room:
                batch[runner], room = request, room - len(request.images)
        return batch

    def _answer(self, batch: dict[greenlet, _Request]) -> None:
        requests = list(batch.values())
        sizes = [len(request.images) for request in requests]
        images = torch.cat([request.images for request in requests])

        def resend(count: int, cause: str) -> None:
            for request in requests:
                request.resend(count if len(requests) == 1 else len(request.images), cause)

        try:
            with torch.no_grad():
                outputs = self.session.scores(images, requests[0].batch_size, resend)
        except (ModelError, torch.OutOfMemoryError, QueriesExhausted) as error:
            if len(batch) == 1:
                (runner,) = batch
                self._resume(runner, runner.throw, error)
                return
            self._most_that_fit = len(images) // 2
            sent = len(images) - getattr(error, "unsent", 0)
            for (runner, request), size in zip(batch.items(), sizes, strict=True):
                self._try_alone(runner, request, sent=min(max(sent, 0), size))
                sent -= size
        else:
            for runner, own in zip(batch, outputs.split(sizes), strict=True):
                self._resume(runner, runner.switch, own)

    def _try_alone(self, runner: greenlet, request: _Request, sent: int) -> None:
        """After a shared call that failed: a job's oracle can recover from a call of its own."""
        try:
            request.resend(sent, "a failed call")
            request.alone = True
        except QueriesExhausted as exhausted:
            exhausted.unsent = len(request.images) - sent
            self._resume(runner, runner.throw, exhausted)


@contextmanager
def open_pool(session: Session, slots: int) -> Iterator[Executor]:
    """Jobs that are unfinished when the block ends are stopped, and save what they paid for."""
    pool = _Pool(session, slots)
    with private_global_generators(), torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield pool
        finally:
            for runner in pool.waiting:
                with suppress(OSError):  # which must not hide why the block ended
                    runner.throw()
