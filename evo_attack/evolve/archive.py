"""The MAP-Elites archive: one elite per cell, and every child offered to every cell."""

from typing import Any

import torch
from torch import Generator, Tensor

from evo_attack.evolve.operators import integers


class Archive:
    """Genomes may be a tensor, or anything that is read and written by rows as one is.

    Attributes:
        fitness: (cells,), minus infinity for an empty cell.
        births: (cells,) which child, counted over the whole run, holds each cell. Cells that
            share an elite have the same number.
    """

    def __init__(self, cells: int, device: torch.device) -> None:
        self.fitness = torch.full((cells,), -torch.inf, dtype=torch.float32, device=device)
        self.births = torch.zeros(cells, dtype=torch.int64, device=device)
        self.genomes: Any = None
        self.offered = 0

    def offer(self, children: Any, fitness: Tensor) -> None:
        """A cell goes to its best child by (children, cells) fitness, if that is strictly better.

        The first child wins a tie.
        """
        best, child = fitness.float().max(0)
        taken = (best > self.fitness).nonzero()[:, 0]
        winners = child[taken]
        if self.genomes is None:
            self.genomes = children[child]
        else:
            self.genomes[taken] = children[winners]
        self.fitness[taken] = best[taken]
        self.births[taken] = self.offered + winners
        self.offered += len(fitness)

    def distinct(self, cells: Tensor) -> tuple[Any, Tensor]:
        """The genomes of these cells, each once, and every cell's place among them."""
        births, places = self.births[cells].unique(return_inverse=True)
        holders = torch.zeros_like(births).scatter_reduce_(0, places, cells, "amax")
        return self.genomes[holders], places


def select_uniform(cells: Tensor, count: int, generator: Generator) -> Tensor:
    return cells[integers(generator, len(cells), count)]


def select_in_turn(cells: Tensor, count: int, generator: Generator) -> Tensor:
    """Each cell as often as any other, give or take one."""
    order = torch.randperm(len(cells), generator=generator, device=cells.device)
    return cells[order[torch.arange(count, device=cells.device) % len(cells)]]
