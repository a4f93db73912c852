"""How large an attack's work units are, and how those under way share `max_queries`."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from evo_attack.data.image_format import Shape
from evo_attack.methods.base import Method
from evo_attack.oracle.statistics import Recorder
from evo_attack.settings import AttackSettings
from evo_attack.storage import top_up
from evo_attack.storage.attack_store import AttackStore, FinishedUnit
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.journal import sent_by_job


def unit_sizes(
    method: Method, shape: Shape, device: torch.device, per_image: int, unit_size: int | None
) -> tuple[int, int]:
    """The images in a unit, and the searches that run together, with `per_image` of each image.

    A search keeps some 200 bytes per pixel, so they take 0.2 GB on a CPU and 2 on a GPU.
    """
    pixels, most = (2**20, 1024) if device.type == "cpu" else (2**23, 4096)
    if method.needs_gradients and device.type == "cpu":
        most = 256  # their units cannot be resumed part of the way
    fitting = min(max(pixels // (shape[1] * shape[2]), 1), most)
    unit_size = unit_size or max(1, fitting // per_image)
    return unit_size, max(unit_size, fitting)


class UnderWay(NamedTuple):
    images: Tensor
    max_queries: int | None
    wait: Callable[[], FinishedUnit]
    recorder: Recorder
    earlier: top_up.Earlier | None


class UnitQueue:
    """Units finish in order, and go into the store."""

    def __init__(
        self, store: AttackStore, folder: RunFolder | None, method: Method, settings: AttackSettings
    ) -> None:
        self._store, self._folder, self._method, self._settings = store, folder, method, settings
        self._under_way: deque[UnderWay] = deque()
        self._paid_ahead: dict[int, int] = {}

    def expect(self, numbers: Iterable[int]) -> None:
        """An interrupted run may have paid for some of these units' queries."""
        if self._folder:
            self._paid_ahead = {n: sent_by_job(self._folder, f"unit-{n}") for n in numbers}

    @property
    def sent(self) -> int:
        """By the units that are not in the store."""
        under_way = sum(unit.recorder.sent for unit in self._under_way)
        return under_way + sum(self._paid_ahead.values())

    def make_room(self, number: int, slots: int, ample: Callable[[], int]) -> int | None:
        """The unit's share of `max_queries`. With less than `ample`, it waits to run alone."""

        def is_short() -> bool:
            return (left := self._unpromised()) is not None and left < ample()

        while len(self._under_way) >= slots or (self._under_way and is_short()):
            self._collect()
        self._paid_ahead.pop(number, None)
        left = self._unpromised()
        return min(left, ample()) if left is not None and slots > 1 else left

    def add(self, unit: UnderWay) -> None:
        self._under_way.append(unit)

    def finish(self) -> None:
        while self._under_way:
            self._collect()

    def _unpromised(self) -> int | None:
        if self._settings.max_queries is None:
            return None
        promised = sum(own.max_queries or 0 for own in self._under_way)
        promised += sum(self._paid_ahead.values())
        return self._settings.max_queries - self._store.stats.sent - promised

    def _collect(self) -> None:
        images, _, wait, recorder, earlier = self._under_way[0]
        finished, number = wait(), self._store.units
        if earlier:
            finished = earlier.merged(finished, self._method)
        if self._folder and self._folder.top_ups:
            finished = top_up.with_unused_named(finished)
        self._store.add(finished, images)
        if finished.failure:
            raise finished.failure
        self._under_way.popleft()
        recorder.close(bool(top_up.can_gain(finished, self._method, self._settings).any()))
        top_up.forget_earlier(self._folder, number)
