"""Looking for classes that the answers hide, as top-k answers and rounded ones do."""

from typing import Any

import torch
from torch import Generator, Tensor

from evo_attack.evolve.operators import integers

SIZE = 100


class NoveltyPool:
    """The genomes whose answers show the classes that have been seen least.

    A hidden class has no score to climb. Breeding from these leads on to classes not yet seen.
    """

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self._kept: dict[str, Any] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._kept)

    def state(self) -> dict[str, Any]:
        return self._kept

    def restore(self, state: dict[str, Any]) -> None:
        self._kept = state

    def draw(self, count: int) -> Any:
        return self._kept["genomes"][integers(self.generator, SIZE, count)]

    def offer(self, children: Any, shown: Tensor) -> None:
        """With the (children, classes) that their answers showed."""
        shown = shown.float()
        if not self._kept:
            first = torch.arange(SIZE, device=shown.device) % len(shown)
            self._kept = {"genomes": children[first], "shown": shown.new_zeros(SIZE, len(shown.T))}
            self._kept["sightings"] = torch.ones_like(shown[0])
        rarity = 1 / self._kept["sightings"].add_(shown.sum(0))
        # The most novel children meet the least novel members. A tie goes to the child, which
        # lets the pool drift while the answers stay the same.
        count = min(len(shown), SIZE)
        offered, child = (shown @ rarity).topk(count)
        held, member = (self._kept["shown"] @ rarity).topk(count, largest=False)
        wins = (offered >= held).nonzero()[:, 0]
        self._kept["genomes"][member[wins]] = children[child[wins]]
        self._kept["shown"][member[wins]] = shown[child[wins]]
