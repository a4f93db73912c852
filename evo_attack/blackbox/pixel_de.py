"""The differential evolution of Su, Vargas and Sakurai, and its blind counterpart."""

from functools import partial

import torch
from torch import Tensor

from evo_attack.criteria import Goal
from evo_attack.evolve import operators
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.deap_adapters import StockOperator
from evo_attack.evolve.search import AttackSearch
from evo_attack.evolve.toolbox import Operators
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
        return self.within_mask(self.toolbox.initialise(operators.offspring_count(self.queries)))

    def within_mask(self, genes: Tensor) -> Tensor:
        """Pixels that the mask forbids move to random places that it allows."""
        if (mask := self.evaluator.mask) is None:
            return genes
        allowed, pixels = mask.flatten(1), genes.reshape(len(genes), -1, 2 + self.channels).clone()
        inside = allowed.gather(1, self._positions(pixels))
        chances = operators.uniform(self.generator, *inside.shape)
        drawn = operators.weighted_draw(allowed.float(), chances)
        places = torch.stack([drawn // self.width, drawn % self.width], 2) + 0.5
        pixels[:, :, :2] = pixels[:, :, :2].where(inside[:, :, None], places)
        return pixels.view_as(genes)

    def _positions(self, pixels: Tensor) -> Tensor:
        row, column = (
            pixels[:, :, :2].nan_to_num().clamp(min=0).minimum(self.sides - 1).long().unbind(2)
        )
        return row * self.width + column

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        genes = genes.view(len(genes), self.pixels, -1).nan_to_num()
        colours = genes[:, :, 2:].round().clamp(0, 255).to(torch.uint8)
        return paint(images, self._positions(genes), colours)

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
        return super().operators() | {
            "mutate": mutate,
            "mate": operators.no_crossover,
            "select": operators.select_pairwise,
        }

    def adapters(self) -> Operators:
        return super().adapters() | {"select": StockOperator.select_survivors}

    def generate(self) -> Tensor:
        if self.queries == 0:
            self.population = self.within_mask(self.toolbox.initialise(self.size))
            self.fitness = torch.full_like(self.population[:, :, 0], -torch.inf)
            return self.population
        children = self.toolbox.mate(self.toolbox.mutate(self.population), self.population)
        children = children.unflatten(2, (self.pixels, -1))
        # Clipped coordinates would pile up on the border, so they wrap around instead.
        places, colours = children[..., :2] % self.sides, children[..., 2:].clamp(0, 255)
        return self.within_mask(torch.cat([places, colours], 3).flatten(2))

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        super().update(genes, fitness)
        self.population, self.fitness = self.toolbox.select(
            self.population, self.fitness, genes, fitness
        )
