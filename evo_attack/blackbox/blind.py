"""Random search within each threat: the yardstick that a guided search must beat."""

import torch
from torch import Generator, Tensor

from evo_attack.blackbox.l2 import onto_sphere
from evo_attack.blackbox.linf import shifted
from evo_attack.blackbox.patch import stamp
from evo_attack.evolve.operators import brood_size, integers, normal, uniform
from evo_attack.evolve.referee import Referee
from evo_attack.evolve.search import Search
from evo_attack.methods import L2, Linf, Patch


class BlindSearch(Search):
    """Each candidate is drawn as it is rendered, so the genes say nothing."""

    learns = False

    def __init__(self, method: Linf | L2 | Patch, referee: Referee, generator: Generator) -> None:
        super().__init__(referee, generator)
        self.method, self.queries = method, 0

    def generate(self) -> Tensor:
        return torch.zeros(self.searches, brood_size(self.queries), device=self.generator.device)

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        generator, method = self.generator, self.method
        if isinstance(method, L2):
            return onto_sphere(images, normal(generator, *images.shape), method.bound)
        if isinstance(method, Linf):
            return shifted(images, (2 * integers(generator, 2, *images.shape) - 1) * method.bound)
        signs = integers(generator, 2, len(images), self.channels, method.size, method.size)
        return stamp(images, signs, uniform(generator, len(images), 2))

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        self.queries += genes.shape[1]
