"""MAP-Elites with one cell per class, for any encoding."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from deap.base import Toolbox
from torch import Generator, Tensor

from evo_attack.evolve.archive import select_in_turn, select_uniform
from evo_attack.fooling.curator import Curator
from evo_attack.methods.encodings import Encoding

MOST_CHILDREN = 400


class MapElites(ABC):
    fewest_children = 4

    def __init__(self, encoding: Encoding, curator: Curator, generator: Generator) -> None:
        self.encoding, self.curator, self.generator = encoding, curator, generator
        self.shape = curator.oracle.shape
        self.toolbox = Toolbox()
        for name in ("generate", "evaluate", "update", "initialise", "mutate", "render"):
            self.toolbox.register(name, getattr(self, name))
        select = select_uniform if encoding.parents == "uniform" else select_in_turn
        self.toolbox.register("select", select, generator=generator)

    @abstractmethod
    def initialise(self, count: int) -> Any:
        """Random genomes."""

    @abstractmethod
    def mutate(self, parents: Any) -> Any:
        """One child per parent."""

    @abstractmethod
    def render(self, genomes: Any) -> Tensor:
        """uint8 (genomes, C, H, W)."""

    def generate(self) -> Any:
        curator = self.curator
        if curator.generation == 0:
            return self.toolbox.initialise(
                curator.affordable(self.encoding.children or 4 * self.fewest_children)
            )
        if self.encoding.parents == "uniform":
            cells = torch.arange(len(curator.classes), device=self.generator.device)
        else:
            cells = curator.unfinished
        children = self.encoding.children or min(
            max(len(cells), self.fewest_children), MOST_CHILDREN
        )
        parents = self.toolbox.select(cells, curator.affordable(children))
        return self.toolbox.mutate(curator.archive.genomes[parents])

    def evaluate(self, children: Any) -> Tensor:
        return self.curator.evaluate(children, self.toolbox.render)

    def update(self, children: Any, fitness: Tensor) -> None:
        self.curator.archive.offer(children, fitness)
