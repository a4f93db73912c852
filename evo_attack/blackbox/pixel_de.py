"""The differential evolution of Su, Vargas and Sakurai, and its blind counterpart."""

from functools import partial

import torch
from torch import Tensor

from evo_attack.criteria import Goal
from evo_attack.evolve import operators
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.search import AttackSearch, Operators
from evo_attack.proposals.painting import paint


class RandomPixels(AttackSearch):
    """Draws every candidate afresh. A genome is (row, column, colour) for each changed pixel."""

    learns = False

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        self.pixels, self.queries = int(evaluator.threat.bound), 0
        self.sides = torch.tensor([self.height, self.width], device=self.generator.device)

    def operators(self) -> Operators:
        return {"initialise": self.initialise}

    def initialise(self, count: int) -> Tensor:
        shape = (self.searches, count, self.pixels)
        places = operators.uniform(self.generator, *shape, 2) * self.sides
        colours = 128 + 127 * operators.normal(self.generator, *shape, self.channels)
        return torch.cat([places, colours.clamp(0, 255)], 3).flatten(2)

    def generate(self) -> Tensor:
        return self.toolbox.initialise(operators.offspring_count(self.queries))

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        genes = genes.view(len(genes), self.pixels, -1).nan_to_num()
        row, column = genes[:, :, :2].clamp(min=0).minimum(self.sides - 1).long().unbind(2)
        colours = genes[:, :, 2:].round().clamp(0, 255).to(torch.uint8)
        return paint(images, row * self.width + column, colours)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        self.queries += genes.shape[1]


class DifferentialEvolution(RandomPixels):
    """DE/rand/1 with F = 0.5 and no crossover; a child competes with the parent at its index."""

    per_search = ("population", "fitness")
    learns = True

    def __init__(self, evaluator: AttackEvaluator, size: int) -> None:
        super().__init__(evaluator)
        self.size, evaluator.measure = size, Goal.odds

    def operators(self) -> Operators:
        mutate = partial(operators.mutate_differential, generator=self.generator)
        return super().operators() | {"mutate": mutate, "select": operators.select_pairwise}

    def generate(self) -> Tensor:
        if self.queries == 0:
            self.population = self.toolbox.initialise(self.size)
            self.fitness = torch.full_like(self.population[:, :, 0], -torch.inf)
            return self.population
        children = self.toolbox.mutate(self.population).unflatten(2, (self.pixels, -1))
        # Clipped coordinates would pile up on the border, so they wrap around instead.
        places, colours = children[..., :2] % self.sides, children[..., 2:].clamp(0, 255)
        return torch.cat([places, colours], 3).flatten(2)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        super().update(genes, fitness)
        self.population, self.fitness = self.toolbox.select(
            self.population, self.fitness, genes, fitness
        )
