"""MAP-Elites with one cell per class, for any encoding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cppn
from cppn.population import MAX_WEIGHT
from evo_attack.errors import InputError
from evo_attack.evolve.archive import select_in_turn, select_uniform
from evo_attack.evolve.archive_evaluator import ArchiveEvaluator
from evo_attack.evolve.deap_adapters import StockOperator
from evo_attack.evolve.operators import no_crossover
from evo_attack.evolve.search import Search
from evo_attack.evolve.toolbox import Operators
from evo_attack.fooling.encodings import Encoding

MOST_CHILDREN = 400


class MapElites(Search[ArchiveEvaluator]):
    def __init__(self, evaluator: ArchiveEvaluator, encoding: Encoding) -> None:
        super().__init__(evaluator)
        self.encoding = encoding

    def operators(self) -> Operators:
        select = select_uniform if self.encoding.parents == "uniform" else select_in_turn
        select = partial(select, generator=self.generator)
        return {
            "initialise": self.initialise,
            "select": select,
            "mate": no_crossover,
            "mutate": self.mutate,
        }

    def adapters(self) -> Operators:
        def select(stock: StockOperator, cells: Tensor, count: int) -> Tensor:
            return cells[stock.select(self.evaluator.archive.fitness[cells], count)]

        return {
            "select": select,
            "mate": lambda stock, first, second: _varied(stock.mate, first, second),
            "mutate": lambda stock, parents: _varied(stock.mutate, parents),
        }

    def initialise(self, count: int) -> Any:
        genomes = self.encoding.initialise(count, self.shape, self.generator)
        if not isinstance(genomes, Tensor | cppn.Population) or len(genomes) != count:
            raise InputError(f"initialise must return a tensor with {count} rows, one per genome.")
        return genomes

    def mutate(self, parents: Any) -> Any:
        return self.encoding.mutate(parents, self.evaluator.generation, self.generator)

    def render(self, genomes: Any) -> Tensor:
        return self.encoding.render(genomes, self.shape)

    def generate(self) -> Any:
        evaluator = self.evaluator
        if evaluator.generation == 0:
            return self.toolbox.initialise(
                evaluator.affordable(self.encoding.children or 4 * self.encoding.fewest_children)
            )
        if self.encoding.parents == "uniform":
            cells = torch.arange(len(evaluator.classes), device=self.generator.device)
        else:
            cells = evaluator.unfinished
        children = self.encoding.children or min(
            max(len(cells), self.encoding.fewest_children), MOST_CHILDREN
        )
        parents = self.toolbox.select(cells, evaluator.affordable(children))
        genomes = evaluator.archive.genomes[parents]
        if getattr(self.toolbox.mate, "func", None) is not no_crossover:  # copying mates takes time
            genomes = self.toolbox.mate(genomes, evaluator.archive.genomes[parents.roll(1)])
        return self.toolbox.mutate(genomes)

    def update(self, children: Any, fitness: Tensor) -> None:
        self.evaluator.archive.offer(children, fitness)


def _varied(operator: Callable[..., Tensor], *parents: Any) -> Any:
    """To DEAP, a genome is all the values of its tensor, or the weights of a CPPN."""
    if not isinstance(parents[0], cppn.Population):
        return operator(*(genomes.reshape(len(genomes), -1) for genomes in parents)).view_as(
            parents[0]
        )
    weights = operator(*(genomes.weight for genomes in parents))
    return replace(parents[0], weight=weights.clamp(-MAX_WEIGHT, MAX_WEIGHT))
