"""Random search within each threat: the yardstick that a guided search must beat."""

import torch
from torch import Tensor

from evo_attack.blackbox.patch import stamp
from evo_attack.evolve.operators import integers, normal, offspring_count, uniform
from evo_attack.evolve.search import AttackSearch
from evo_attack.proposals.grid import onto_sphere, shifted
from evo_attack.proposals.places import patch_places
from evo_attack.threats import L2Threat, LinfThreat


class RandomSearch(AttackSearch):
    """Each candidate is drawn as it is rendered, so the genes say nothing."""

    learns = False
    queries = 0

    def generate(self) -> Tensor:
        return torch.zeros(
            self.searches, offspring_count(self.queries), device=self.generator.device
        )

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        generator, evaluator, threat = self.generator, self.evaluator, self.evaluator.threat
        if isinstance(threat, L2Threat):
            return onto_sphere(
                images, evaluator.masked(normal(generator, *images.shape)), threat.bound
            )
        if isinstance(threat, LinfThreat):
            return shifted(images, (2 * integers(generator, 2, *images.shape) - 1) * threat.bound)
        side = int(threat.bound)
        signs = integers(generator, 2, len(images), self.channels, side, side)
        if (mask := evaluator.masks_of(evaluator.rendering)) is None:
            return stamp(images, signs, uniform(generator, len(images), 2))
        return stamp(images, signs, patch_places(mask, side, generator))

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        self.queries += genes.shape[1]
