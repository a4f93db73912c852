"""MAP-Elites with one cell per class, for any encoding."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from evo_attack.evolve.archive import select_in_turn, select_uniform
from evo_attack.evolve.archive_evaluator import ArchiveEvaluator
from evo_attack.evolve.search import Operators, Search
from evo_attack.fooling.encodings import Encoding

MOST_CHILDREN = 400


class MapElites(Search[ArchiveEvaluator]):
    def __init__(self, evaluator: ArchiveEvaluator, encoding: Encoding) -> None:
        super().__init__(evaluator)
        self.encoding = encoding

    def operators(self) -> Operators:
        select = select_uniform if self.encoding.parents == "uniform" else select_in_turn
        select = partial(select, generator=self.generator)
        return {"initialise": self.initialise, "select": select, "mutate": self.mutate}

    def initialise(self, count: int) -> Any:
        return self.encoding.initialise(count, self.shape, self.generator)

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
        return self.toolbox.mutate(evaluator.archive.genomes[parents])

    def update(self, children: Any, fitness: Tensor) -> None:
        self.evaluator.archive.offer(children, fitness)
