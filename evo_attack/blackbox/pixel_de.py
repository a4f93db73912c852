"""The differential evolution of Su, Vargas and Sakurai, and its blind counterpart."""

import torch
from torch import Generator, Tensor

from evo_attack.evolve import operators
from evo_attack.evolve.painting import paint
from evo_attack.evolve.referee import Referee
from evo_attack.evolve.search import Search
from evo_attack.goals import Goal
from evo_attack.methods import Pixel


class RandomPixels(Search):
    """Draws every candidate afresh. A genome is (row, column, colour) for each changed pixel."""

    learns = False

    def __init__(self, method: Pixel, referee: Referee, generator: Generator) -> None:
        super().__init__(referee, generator)
        self.pixels, self.queries = method.pixels, 0
        self.sides = torch.tensor([self.height, self.width], device=generator.device)
        self.toolbox.register("initialise", self.initialise)

    def initialise(self, count: int) -> Tensor:
        shape = (self.searches, count, self.pixels)
        places = operators.uniform(self.generator, *shape, 2) * self.sides
        colours = 128 + 127 * operators.normal(self.generator, *shape, self.channels)
        return torch.cat([places, colours.clamp(0, 255)], 3).flatten(2)

    def generate(self) -> Tensor:
        return self.toolbox.initialise(operators.brood_size(self.queries))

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
    measure = staticmethod(Goal.odds)

    def __init__(self, method: Pixel, referee: Referee, generator: Generator) -> None:
        super().__init__(method, referee, generator)
        self.size = method.population
        self.toolbox.register("mutate", operators.mutate_differential, generator=generator)
        self.toolbox.register("select", operators.select_pairwise)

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
