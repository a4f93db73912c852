"""Projected gradient descent in L-infinity (Madry et al., 2018)."""

from torch import Generator, Tensor

from evo_attack.evolve.referee import Referee
from evo_attack.methods import PGD
from evo_attack.whitebox.gradients import GradientSearch
from evo_attack.whitebox.steps import random_start, sign_step


class ProjectedGradient(GradientSearch):
    """The iterate stays a float, so that steps of less than a level add up."""

    per_search = ("originals", "images")
    images: Tensor
    taken: int

    def __init__(self, method: PGD, referee: Referee, generator: Generator) -> None:
        super().__init__(method, referee, generator)
        self.eps, self.steps, self.starts_left = method.bound / 255, method.steps, method.restarts
        self.size = float(method.step_size or 5 * self.eps / method.steps)
        self._start()

    def generate(self) -> Tensor:
        return self.images[:, None]

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        if self.taken < self.steps:
            self.images = sign_step(self.images, self.gradient, self.size, self.originals, self.eps)
            self.taken += 1
        elif self.starts_left:
            self._start()
        else:
            self.referee.end_searches()

    def _start(self) -> None:
        self.images, self.taken = random_start(self.originals, self.eps, self.generator), 0
        self.starts_left -= 1
