"""Where in each image a change is likely to matter, on a grid of at most 32x32 cells."""

import torch
from torch import Generator, Tensor

from evo_attack.evolve.operators import gaussian_kernel, uniform
from evo_attack.evolve.search import PerSearch

MOST_CELLS = 32
REACH = 0.1
"""How far an answer's lesson spreads, as a share of the side."""
DOUBT = 0.5


class Places(PerSearch):
    """A prior that favours the centre, times the kernel-weighted mean of the rewards nearby."""

    per_search = ("reward", "weight")

    def __init__(
        self, searches: int, sides: tuple[int, int], generator: Generator, centre_weight: float
    ) -> None:
        device, self.generator = generator.device, generator
        cells = [min(side, MOST_CELLS) for side in sides]
        self._cells = torch.tensor(cells, device=device)
        self._kernels = [gaussian_kernel(count, REACH * count, device) for count in cells]
        down, across = (torch.linspace(-1, 1, count, device=device) ** 2 for count in cells)
        self._prior = (-centre_weight * (down[:, None] + across)).exp()
        self.reward, self.weight = torch.zeros(2, searches, *cells, device=device)

    def draw(self, count: int, greed: float = 1) -> Tensor:
        """(searches, count, 2) rows and columns, as shares of the sides."""
        odds = ((self.reward + DOUBT) / (self.weight + DOUBT)) ** greed * self._prior
        cells = odds.flatten(1).multinomial(count, replacement=True, generator=self.generator)
        corners = torch.stack([cells // odds.shape[2], cells % odds.shape[2]], 2)
        return (corners + uniform(self.generator, *corners.shape)) / self._cells

    def learn(self, places: Tensor, rewards: Tensor, known: Tensor) -> None:
        """Rewards are (searches, count), and 1 on average."""
        rows, columns = (places * self._cells).long().minimum(self._cells - 1).unbind(2)
        down, across = self._kernels[0][rows].mT, self._kernels[1][columns] * known[:, :, None]
        self.reward.baddbmm_(down, across * rewards[:, :, None])
        self.weight.baddbmm_(down, across)
