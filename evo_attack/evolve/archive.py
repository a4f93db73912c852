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
        self._genomes: Any = None
        # Children, and for each cell the one that has won it or -1.
        self._winners: tuple[Any, Tensor] | None = None
        self.offered = 0

    @property
    def genomes(self) -> Any:
        if self._winners:
            self.fetch_fitness()
        return self._genomes

    @genomes.setter
    def genomes(self, genomes: Any) -> None:
        self._genomes, self._winners = genomes, None

    def offer(self, children: Any, fitness: Tensor) -> None:
        """A cell goes to its best child by (children, cells) fitness, if that is strictly better.

        The first child wins a tie.
        """
        best, child = fitness.float().max(0)
        taken = best > self.fitness
        if self.genomes is None:
            self.genomes = children[child]
        else:
            self._winners = children, child.where(taken, -1)
        self.fitness = best.where(taken, self.fitness)
        self.births = (self.offered + child).where(taken, self.births)
        self.offered += len(fitness)

    def fetch_fitness(self, *extra: Tensor) -> Tensor:
        """On the host, followed by the `extra` numbers. The same wait tells which genomes won."""
        if self._winners is None:
            return torch.cat([self.fitness, *extra]).cpu()
        (children, winners), self._winners = self._winners, None
        fetched = torch.cat([winners.float(), self.fitness, *extra]).cpu()
        winners = fetched[: len(winners)].long()
        if len(taken := (winners >= 0).nonzero()[:, 0]):
            self._genomes[taken] = children[winners[taken]]
        return fetched[len(winners) :]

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
