"""The CPPN encoding: a genome is a small network that draws the image."""

from torch import Tensor

import cppn
from evo_attack.fooling.map_elites import MapElites
from evo_attack.methods.encodings import CPPN


class PatternSearch(MapElites):
    encoding: CPPN
    fewest_children = 64  # laying out a brood costs as much as drawing dozens of small images

    def initialise(self, count: int) -> cppn.Population:
        channels, room = self.shape[0], self.encoding.max_hidden
        return cppn.Population.minimal(count, channels, self.generator, room)

    def mutate(self, parents: cppn.Population) -> cppn.Population:
        return cppn.mutate(parents, self.generator)

    def render(self, genomes: cppn.Population) -> Tensor:
        return cppn.render(genomes, self.shape[1], self.shape[2])
