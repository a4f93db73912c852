"""The direct encoding: a genome is the 8-bit image itself."""

import torch
from torch import Tensor

from evo_attack.evolve.operators import integers, mutate_polynomial
from evo_attack.fooling.map_elites import MapElites
from evo_attack.methods.encodings import Direct


class DirectSearch(MapElites):
    encoding: Direct

    def initialise(self, count: int) -> Tensor:
        return integers(self.generator, 256, count, *self.shape).to(torch.uint8)

    def mutate(self, parents: Tensor) -> Tensor:
        # Below one value per image, most children would repeat their parents.
        rate = max(self.encoding.rate_at(self.curator.generation), 1 / parents[0].numel())
        return mutate_polynomial(parents, self.generator, rate, self.encoding.step_index)

    def render(self, genomes: Tensor) -> Tensor:
        return genomes
