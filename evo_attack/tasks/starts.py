"""Images that already fool the model, from which searches by labels begin."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from evo_attack.criteria import Goal
from evo_attack.data.image_format import shape_text
from evo_attack.data.loading import open_images
from evo_attack.data.sampling import Selection
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, QueriesExhausted
from evo_attack.models.model import Model
from evo_attack.oracle.counting import Oracle
from evo_attack.randomness import private_global_generators

CAUSE = "looking for starts"
MOST_BYTES, MOST_IMAGES = 2**26, 1024
"""Of one unit's candidates."""
MOST_PER_CLASS, BATCH = 4, 16


def open_starts(starts: Any, model: Model) -> ImageSource | None:
    """Their labels, if they have any, only say which to ask about first."""
    if starts is None:
        return None
    with private_global_generators(seed=0):
        return open_images(starts, None, model.format, model.classes, Selection())


class Candidates:
    """Images that are read only if a search needs them, or if they are sent to a worker."""

    def __init__(self, images: ImageSource | Tensor, places: Sequence[int]) -> None:
        self._images, self._places = images, places

    def __len__(self) -> int:
        return len(self._places)

    def __reduce__(self) -> tuple[Any, ...]:
        return Candidates, (torch.cat([*self.batches()]) if self else None, range(len(self)))

    def batches(self) -> Iterator[Tensor]:
        for start in range(0, len(self), BATCH):
            places, images = list(self._places[start : start + BATCH]), self._images
            yield images[places] if isinstance(images, Tensor) else images.take(places)[0]


@dataclass(frozen=True)
class UnitStarts:
    """`own` has one for each of the unit's images, or none; `others` are to choose from."""

    own: Candidates
    others: Candidates
    given: bool


NO_STARTS = UnitStarts(Candidates(torch.zeros(0), ()), Candidates(torch.zeros(0), ()), given=False)


@dataclass(frozen=True)
class Starts:
    """A run's: those that were `given`, or else its own images.

    Attributes:
        own: If there is one for each image, its place in `source`.
    """

    source: ImageSource
    given: bool
    own: Sequence[int] = ()

    @classmethod
    def of(cls, given: ImageSource | None, images: ImageSource) -> Self:
        if given is None:
            return cls(images, False)
        if given.shape != images.shape:
            shapes = (shape_text(source.shape) for source in (given, images))
            raise InputError("The starts are {}, but the images are {}.".format(*shapes))
        by_count = {len(images): range(len(images)), images.total: images.places}
        return cls(given, True, by_count.get(len(given), ()))

    def for_unit(
        self, part: Sequence[int], places: Sequence[int], targets: Tensor | None
    ) -> UnitStarts:
        """`places` are its images' among those given, and `targets` theirs, if they are known."""
        source, own = self.source, [self.own[at] for at in part] if self.own else []
        most = min(MOST_BYTES // torch.Size(source.shape).numel(), MOST_IMAGES)
        likely: list[int] = []
        if source.labels is not None:
            for label in (source.labels if targets is None else targets).unique()[:most].tolist():
                likely += (source.labels == label).nonzero()[:MOST_PER_CLASS, 0].tolist()
        # Given images may be meant to have another class than their label.
        rest = source.sample(most) if self.given or source.labels is None else []
        asked = set(own if self.given else places)
        others = [
            at
            for at in dict.fromkeys([*likely, *rest])
            if (at if self.given else source.places[at]) not in asked
        ]
        return UnitStarts(Candidates(source, own), Candidates(source, others[:most]), self.given)


class StartFinder:
    """For one unit. It asks about a candidate once, and only while some search has no start."""

    def __init__(self, starts: UnitStarts, oracle: Oracle, images: Tensor, classes: Tensor) -> None:
        """`classes` are the model's for the unit's own `images`."""
        self.oracle, self._starts, self._batches = oracle, starts, starts.others.batches()
        self._own_to_ask, count = starts.own.batches(), 0 if starts.given else len(images)
        self.images, self.classes = images[:count], classes[:count]

    def find(self, originals: Tensor, goal: Goal, places: Tensor) -> Tensor:
        """For each search: its own start, or else the nearest, or else its original.

        `places` are those of the searches' images in the unit.
        """
        if not goal.by_top_class or not (goal.targeted or self._starts.given):
            return originals
        with suppress(QueriesExhausted):
            for batch in self._own_to_ask:
                self._ask(batch)
            while not self._fitting(goal).any(1).all():
                if (others := next(self._batches, None)) is None:
                    break
                self._ask(others)
        if len(self.images) == 0:
            return originals
        distances = torch.cdist(originals.flatten(1).float(), self.images.flatten(1).float())
        if len(self._starts.own) in range(1, len(self.images) + 1):
            distances.scatter_(1, places[:, None], -1)
        distance, chosen = distances.masked_fill_(~self._fitting(goal), torch.inf).min(1)
        return self.images[chosen].where((distance < torch.inf).view(-1, 1, 1, 1), originals)

    def _fitting(self, goal: Goal) -> Tensor:
        """(searches, candidates)."""
        if goal.targeted:
            return self.classes == goal.targets[:, None]
        return (self.classes != goal.labels[:, None]) & (self.classes >= 0)

    def _ask(self, images: Tensor) -> None:
        images = images.to(self.oracle.device)
        classes = self.oracle.read(self.oracle.aside(images, CAUSE)).predicted
        self.images = torch.cat([self.images, images])
        self.classes = torch.cat([self.classes, classes])
