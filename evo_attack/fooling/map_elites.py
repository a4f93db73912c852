"""MAP-Elites with one cell per class, for any encoding."""

import math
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
from evo_attack.evolve.archive_evaluator import MOST_IMAGE_BYTES, ArchiveEvaluator, log_odds
from evo_attack.evolve.deap_adapters import StockOperator
from evo_attack.evolve.operators import no_crossover
from evo_attack.evolve.search import Search
from evo_attack.evolve.toolbox import Operators
from evo_attack.fooling.encodings import Adaptive, Canvas, Encoding, is_large
from evo_attack.fooling.novelty import NoveltyPool
from evo_attack.proposals.choices import Choices

MOST_CHILDREN = 400
MEMORY = 1500
"""About how many children's gains the choice of moves remembers."""
MOST_GAIN = 2
NOVELTY_MUTATIONS = 3
Parts = dict[str, Any]
"""State by name: tensors, genomes, or more of the same."""


class MapElites(Search[ArchiveEvaluator]):
    """With `parents="uniform"` it is the paper's. Otherwise it also does two things of its own.

    Siblings that each beat their parent are merged into one child of the next generation, where
    the genome is an image. A class that no answer has shown breeds from a `NoveltyPool`.
    """

    def __init__(self, evaluator: ArchiveEvaluator, encoding: Encoding) -> None:
        super().__init__(evaluator)
        self.encoding, self.choices = encoding, None
        if isinstance(encoding, Adaptive) and encoding.learns:
            moves = encoding.moves(is_large(self.shape))
            self.choices = Choices(1, list(moves.values()), self.generator, MEMORY)
        self.pool = NoveltyPool(self.generator)
        self._merged: Parts = {}
        self._cells: Tensor | None = None
        self._drawn = 0
        self._most_children = min(MOST_CHILDREN, MOST_IMAGE_BYTES // math.prod(self.shape))

    def state(self) -> Parts:
        choices = self.choices.state() if self.choices else {}
        return {"choices": choices, "pool": self.pool.state(), "merged": self._merged}

    def restore(self, state: Parts) -> None:
        if self.choices and "choices" in state:
            self.choices.restore(state["choices"])
        self.pool.restore(state.get("pool", {}))
        self._merged = state.get("merged", {})

    @property
    def is_blind(self) -> bool:
        """Whether it needs gradients, and has only met zeros."""
        return False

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
        if self.choices is None:
            return self.encoding.mutate(parents, self.evaluator.generation, self.generator)
        assert isinstance(self.encoding, Adaptive)
        self._drawn = len(parents)
        return self.encoding.vary(parents, self.choices.draw(len(parents))[0], self.generator)

    def render(self, genomes: Any) -> Tensor:
        return self.encoding.render(genomes, self.shape)

    def generate(self) -> Any:
        evaluator, encoding = self.evaluator, self.encoding
        if evaluator.generation == 0:
            count = encoding.children or 4 * encoding.usual_children(1, self.shape)
            return self.toolbox.initialise(evaluator.affordable(count))
        if encoding.parents == "uniform":
            cells = torch.arange(len(evaluator.classes), device=self.generator.device)
        else:
            cells = evaluator.unfinished
        usual = min(encoding.usual_children(len(cells), self.shape), self._most_children)
        count = evaluator.affordable(encoding.children or usual)
        merged = {name: part[: count // 2] for name, part in self._merged.items()}
        self._cells = parents = self.toolbox.select(cells, count - len(merged.get("cells", ())))
        genomes = evaluator.archive.genomes[parents]
        if self.pool.is_open:
            self._explore(genomes, evaluator.hidden[parents].nonzero()[:, 0])
        if getattr(self.toolbox.mate, "func", None) is not no_crossover:  # copying mates takes time
            genomes = self.toolbox.mate(genomes, evaluator.archive.genomes[parents.roll(1)])
        children = self.toolbox.mutate(genomes)
        if merged:
            self._cells = torch.cat([parents, merged["cells"]])
            return torch.cat([children, merged["genomes"]])
        return children

    def update(self, children: Any, fitness: Tensor) -> None:
        evaluator, cells, self._merged = self.evaluator, self._cells, {}
        if cells is not None and len(cells) == len(children):
            own = fitness.gather(1, cells[:, None])[:, 0]
            gains = log_odds(own) - log_odds(evaluator.archive.fitness[cells])
            gains = gains.nan_to_num_(0).clamp_(0, MOST_GAIN).float()
            known = ~evaluator.hidden[cells]
            gains *= known
            if self.choices and self._drawn:
                self.choices.learn(gains[None, : self._drawn], known[None, : self._drawn].float())
            if isinstance(self.encoding, Canvas) and self.encoding.parents != "uniform":
                self._merge(children, cells, gains > 0)
        evaluator.archive.offer(children, fitness)
        if self.encoding.parents != "uniform" and evaluator.shown is not None:
            if evaluator.hidden.any():
                self.pool.offer(children, evaluator.shown)
            else:
                self.pool.restore({})

    def _explore(self, genomes: Any, places: Tensor) -> None:
        """With moves at random, since those that refine an elite are too timid to lead far."""
        if len(places):
            novel = self.pool.draw(len(places))
            for _ in range(NOVELTY_MUTATIONS - 1):
                novel = self.encoding.mutate(novel, self.evaluator.generation, self.generator)
            genomes[places] = novel

    def _merge(self, children: Tensor, cells: Tensor, better: Tensor) -> None:
        """Small changes to one image nearly add up, so no good sibling need be lost."""
        archive = self.evaluator.archive
        siblings = torch.zeros_like(archive.births).index_add_(0, cells, better.long())
        on_host = cells.where(better & (siblings[cells] > 1), -1).cpu()
        if len(chosen := (on_host >= 0).nonzero()[:, 0]):
            found = on_host[chosen].unique(return_inverse=True)
            chosen, merging, places = (part.to(cells.device) for part in (chosen, *found))
            changes = children[chosen].float() - archive.genomes[cells[chosen]]
            genomes = archive.genomes[merging].float().index_add_(0, places, changes)
            self._merged = {"cells": merging, "genomes": genomes.clamp_(0, 255).byte()}


def _varied(operator: Callable[..., Tensor], *parents: Any) -> Any:
    """To DEAP, a genome is all the values of its tensor, or the weights of a CPPN."""
    if not isinstance(parents[0], cppn.Population):
        return operator(*(genomes.reshape(len(genomes), -1) for genomes in parents)).view_as(
            parents[0]
        )
    weights = operator(*(genomes.weight for genomes in parents))
    return replace(parents[0], weight=weights.clamp(-MAX_WEIGHT, MAX_WEIGHT))
