"""Where in each image a change is likely to matter, on a grid of at most 32x32 cells."""

import torch
from torch import Generator, Tensor

from evo_attack.evolve.operators import gaussian_kernel, uniform, weighted_draw
from evo_attack.evolve.search import PerSearch

MOST_CELLS = 32
REACH = 0.1
"""How far an answer's lesson spreads, as a share of the side."""
PSEUDO_COUNT = 0.5


class Places(PerSearch):
    """A prior that favours the centre, times the kernel-weighted mean of the rewards nearby."""

    per_search = ("tallies",)

    def __init__(
        self, searches: int, sides: tuple[int, int], generator: Generator, centre_weight: float
    ) -> None:
        device, self.generator = generator.device, generator
        cells = [min(side, MOST_CELLS) for side in sides]
        self._cells = torch.tensor(cells, device=device)
        self._corners = torch.cartesian_prod(*(torch.arange(n, device=device) / n for n in cells))
        self._down, self._across = (gaussian_kernel(n, REACH * n, device) for n in cells)
        down, across = (torch.linspace(-1, 1, count, device=device) ** 2 for count in cells)
        self._prior = (-centre_weight * (down[:, None] + across)).exp()
        # The sums of the rewards and of their weights.
        self.tallies = torch.full((searches, 2, *cells), PSEUDO_COUNT, device=device)

    def draw(self, count: int, exponent: float = 1) -> Tensor:
        """(searches, count, 2) rows and columns, as shares of the sides."""
        odds = torch.div(*self.tallies.unbind(1))
        odds = (odds if exponent == 1 else odds.pow_(exponent)).mul_(self._prior)
        chances = uniform(self.generator, len(odds), count, 3)
        cells = weighted_draw(odds.flatten(1), chances[:, :, 0])
        return self._corners[cells].addcdiv_(chances[:, :, 1:], self._cells)

    def learn(self, places: Tensor, lessons: Tensor) -> None:
        """`lessons` are (searches, count, 2): a reward that is 1 on average, and a weight of 1.

        Both are 0 where there was no answer.
        """
        rows, columns = (places * self._cells).long().clamp_(max=self._cells - 1).unbind(2)
        down = (lessons[..., None] * self._down[rows[:, :, None]]).flatten(2)
        self.tallies.flatten(1, 2).baddbmm_(down.mT, self._across[columns])
