"""Which of the images a run takes: all, the first few, or a sample that stands for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from evo_attack.errors import InputError, require_integer


@dataclass(frozen=True)
class Selection:
    """A `limit` is a sample, fixed by `seed`; `first` takes the images in their order.

    Attributes:
        including: The places of a smaller sample, which this one is to hold.
    """

    limit: int | None = None
    first: int | None = None
    seed: int = 0
    including: Sequence[int] = ()

    def __post_init__(self) -> None:
        require_integer("seed", self.seed, least=0)
        for name in ("limit", "first"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))
        if self.limit and self.first:
            raise InputError("Give limit for a sample or first for the first images, not both.")

    def samples(self, total: int) -> bool:
        return self.limit is not None and self.limit < total

    def places(self, total: int, classes: ArrayLike | None = None) -> Sequence[int]:
        """The chosen images in rising order. `classes` has one entry per image, if known."""
        if self.limit is None or self.limit >= total:
            return range(total)[: self.first]
        return self.completed(stratified(total, self.limit, classes, self.seed), total)

    def completed(self, sample: Sequence[int], total: int) -> list[int]:
        """As many places: those of `including`, and then some from all over the sample."""
        kept = {place for place in self.including if place < total}
        others, wanted = [place for place in sample if place not in kept], len(sample) - len(kept)
        return sorted([*kept, *(others[at * len(others) // wanted] for at in range(wanted))])


def stratified(total: int, count: int, classes: ArrayLike | None, seed: int = 0) -> list[int]:
    """One image of each class as far as `count` goes, and the rest in the classes' proportions.

    With classes, a larger sample holds every smaller one. Without, the images may still be sorted
    by class, so one is drawn from each of `count` equal stretches.
    """
    if classes is None:
        classes = np.arange(total) * min(count, total) // total
    _, strata, sizes = np.unique(np.asarray(classes), return_inverse=True, return_counts=True)
    noise = np.random.default_rng(seed).random(total)
    order = np.lexsort((noise, strata))
    ranks = np.empty(total)
    ranks[order] = np.arange(total) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.sort(np.lexsort((noise, ranks / sizes[strata]))[:count]).tolist()
