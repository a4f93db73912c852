"""Where in each image a change is likely to matter, on a grid of at most 32x32 cells."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from evo_attack.evolve.operators import gaussian_kernel, uniform, weighted_draw
from evo_attack.evolve.search import PerSearch

MOST_CELLS = 32
REACH = 0.1
"""How far an answer's lesson spreads, as a share of the side."""
PSEUDO_COUNT = 0.5


class Places(PerSearch):
    """A prior that favours the centre, times the kernel-weighted mean of the rewards nearby."""

    per_search: tuple[str, ...] = ("tallies",)

    def __init__(
        self,
        searches: int,
        sides: tuple[int, int],
        generator: Generator,
        centre_weight: float,
        weights: Tensor | None = None,
    ) -> None:
        """`weights`, (searches, 1, any, any), multiply the prior: 0 keeps a search from a place."""
        device, self.generator = generator.device, generator
        cells = [min(side, MOST_CELLS) for side in sides]
        self._cells = torch.tensor(cells, device=device)
        self._corners = torch.cartesian_prod(*(torch.arange(n, device=device) / n for n in cells))
        self._down, self._across = (gaussian_kernel(n, REACH * n, device) for n in cells)
        down, across = (torch.linspace(-1, 1, count, device=device) ** 2 for count in cells)
        self._prior = (-centre_weight * (down[:, None] + across)).exp()
        if weights is not None:
            self._prior = (
                self._prior * F.adaptive_avg_pool2d(weights.float(), (cells[0], cells[1]))[:, 0]
            )
            self.per_search += ("_prior",)
        # The sums of the rewards and of their weights.
        self.tallies = torch.full((searches, 2, *cells), PSEUDO_COUNT, device=device)

    def odds(self, exponent: float = 1) -> Tensor:
        """(searches, rows, columns) of cells."""
        means = torch.div(*self.tallies.unbind(1))
        return (means if exponent == 1 else means.pow_(exponent)).mul_(self._prior)

    def draw(self, count: int, exponent: float = 1) -> Tensor:
        """(searches, count, 2) rows and columns, as shares of the sides."""
        chances = uniform(self.generator, len(self.tallies), count, 3)
        cells = weighted_draw(self.odds(exponent).flatten(1), chances[:, :, 0])
        return self._corners[cells].addcdiv_(chances[:, :, 1:], self._cells)

    def learn(self, places: Tensor, lessons: Tensor) -> None:
        """`lessons` are (searches, count, 2): a reward that is 1 on average, and a weight of 1.

        Both are 0 where there was no answer.
        """
        rows, columns = (places * self._cells).long().clamp_(max=self._cells - 1).unbind(2)
        down = (lessons[..., None] * self._down[rows[:, :, None]]).flatten(2)
        self.tallies.flatten(1, 2).baddbmm_(down.mT, self._across[columns])


def patch_weights(mask: Tensor, side: int) -> Tensor:
    """(N, 1, tops, lefts) odds for a square's place, which favour those that a mask clips least."""
    covered = F.avg_pool2d(F.avg_pool2d(mask.float(), (side, 1), 1), (1, side), 1)
    return (covered / covered.amax((2, 3), keepdim=True)) ** 8


def patch_places(mask: Tensor, side: int, generator: Generator) -> Tensor:
    """(N, 2) random places for a square, as shares of the room that it has to move in."""
    weights = patch_weights(mask, side)
    tops, lefts = weights.shape[2:]
    drawn = weighted_draw(weights.flatten(1), uniform(generator, len(mask), 1))
    return torch.cat([(drawn // lefts + 0.5) / tops, (drawn % lefts + 0.5) / lefts], 1)
