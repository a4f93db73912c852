"""Gradient ascent on each class's log-odds: what the weights are worth for fooling."""

import torch
from torch import Tensor

from evo_attack.evolve.archive_evaluator import ArchiveEvaluator
from evo_attack.fooling.encodings import Encoding
from evo_attack.fooling.map_elites import MapElites, Parts
from evo_attack.oracle.gradients import differentiate

FIRST_STEP, LEAST_STEP, MOST_STEP = 4.0, 1.0, 32.0
"""A step's root mean square, in grey levels. Less than one would mostly be rounded away."""
GROWTH, SHRINKAGE = 1.2, 0.7


class Ascent(MapElites):
    """Each class has one 8-bit image that climbs, also downhill. The archive keeps the best."""

    def __init__(self, evaluator: ArchiveEvaluator, encoding: Encoding) -> None:
        super().__init__(evaluator, encoding)
        self._climbers: dict[str, Tensor] = {}

    def state(self) -> Parts:
        return self._climbers

    def restore(self, state: Parts) -> None:
        self._climbers = state

    @property
    def is_blind(self) -> bool:
        return bool(self._climbers) and not self._climbers["had_slope"].any()

    def generate(self) -> Tensor:
        evaluator = self.evaluator
        if evaluator.generation == 0:  # only an answer tells how many classes there are
            return self.toolbox.initialise(1)
        if not self._climbers:
            fitness = evaluator.archive.fitness
            self._climbers = {
                "images": evaluator.archive.genomes.clone(),
                "steps": torch.full_like(fitness, FIRST_STEP, dtype=torch.float32),
                "fitness": torch.full_like(fitness, -torch.inf),
                "had_slope": torch.zeros_like(fitness, dtype=torch.bool),
            }
        cells = evaluator.unfinished
        count = evaluator.affordable(min(len(cells), self.encoding.children or self._most_children))
        self._cells = self.toolbox.select(cells, count)
        return self._climbers["images"][self._cells]

    def evaluate(self, children: Tensor) -> Tensor:
        if self._cells is None:
            return super().evaluate(children)
        classes = self.evaluator.classes[self._cells, None]

        def log_odds(scores: Tensor, part: slice) -> Tensor:
            others = scores.scatter(1, classes[part], -torch.inf).logsumexp(1)
            return scores.gather(1, classes[part])[:, 0] - others

        answers, self._gradient = differentiate(self.evaluator.oracle, children, None, log_odds)
        return self.evaluator.judge(answers.outputs)

    def update(self, children: Tensor, fitness: Tensor) -> None:
        self.evaluator.archive.offer(children, fitness)
        if (cells := self._cells) is None:
            return
        climbers, own = self._climbers, fitness.gather(1, cells[:, None])[:, 0]
        change = torch.where(own > climbers["fitness"][cells], GROWTH, SHRINKAGE)
        steps = (climbers["steps"][cells] * change).clamp_(LEAST_STEP, MOST_STEP)
        # What would push a value beyond black or white must not use up the step.
        slope = self._gradient.mul_(children != torch.where(self._gradient > 0, 255, 0))
        largest = slope.abs().amax((1, 2, 3), keepdim=True)
        slope /= largest  # first, since the square of a tiny gradient is zero
        slope *= steps.view_as(largest) / slope.square().mean((1, 2, 3), keepdim=True).sqrt_()
        moved = slope.nan_to_num_(0).add_(children).round_().clamp_(0, 255).byte()
        climbers["images"][cells] = moved.where(largest > 0, self.toolbox.mutate(children))
        climbers["steps"][cells], climbers["fitness"][cells] = steps, own
        climbers["had_slope"][cells] |= largest.flatten() > 0
