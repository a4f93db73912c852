"""What the searches with gradients share."""

import torch
from torch import Tensor

from evo_attack.criteria import Goal
from evo_attack.errors import InputError
from evo_attack.evolve.attack_evaluator import AttackEvaluator, Measure, Render
from evo_attack.evolve.search import AttackSearch
from evo_attack.oracle.gradients import differentiate

NEEDS_GRADIENTS = "A method whose search takes gradients must set needs_gradients = True."


def usable_gradient(evaluator: AttackEvaluator, rows: Tensor, gradient: Tensor) -> Tensor:
    """The part of it that lies within the mask. It is noted as evidence."""
    if evaluator.masks is not None:
        gradient = gradient * evaluator.masks[rows]
    evaluator.evidence.add_gradients(rows, gradient.flatten(1).abs().amax(1) > 0)
    return gradient


def granted_one_each(evaluator: AttackEvaluator) -> Tensor:
    """The places of the active searches that can afford one more query."""
    return evaluator.granted(1)[:, 0]


def evaluate_with_gradient(
    evaluator: AttackEvaluator, genes: Tensor, render: Render, objective: Measure = Goal.loss
) -> tuple[Tensor, Tensor]:
    """The (active, 1) fitness of one genome per search, and the gradient at its 8-bit candidate."""
    asked = granted_one_each(evaluator)
    rows = evaluator.active[asked]
    candidates, goal = evaluator.candidates(rows, genes[asked], render), evaluator.goals[rows]
    answers, gradient = differentiate(
        evaluator.oracle, candidates, rows, lambda s, part: objective(goal[part], s)
    )
    fitness = torch.full((len(genes), 1), -torch.inf, device=genes.device)
    fitness[asked, 0] = evaluator.consider(candidates, rows, answers, goal)
    gradient = usable_gradient(evaluator, rows, gradient)
    if len(asked) < len(genes):
        gradient = gradient.new_zeros(len(genes), *gradient.shape[1:]).index_copy_(
            0, asked, gradient
        )
    return fitness, gradient


class GradientSearch(AttackSearch):
    """A search for a method that `needs_gradients`. A subclass gives `generate` and `update`.

    A genome is a [0, 1] image, and `generate` returns one per search: (searches, 1, C, H, W). It is
    rounded to 8 bits and asked about. Call `evaluator.end_searches()` after the last step.

    Attributes:
        originals: (searches, C, H, W), in [0, 1].
        gradient: The same shape: that of `objective`, at the latest candidates.
        objective: Maps a goal and its outputs to what is climbed; by default the criterion's loss.
    """

    per_search: tuple[str, ...] = ("originals",)
    has_an_end = True

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        if not evaluator.gradients:
            raise InputError(NEEDS_GRADIENTS)
        self.objective: Measure = Goal.loss
        self.originals = evaluator.originals / 255

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return (genes * 255).round_().to(torch.uint8)

    def evaluate(self, genes: Tensor) -> Tensor:
        fitness, self.gradient = evaluate_with_gradient(
            self.evaluator, genes[:, 0], self.toolbox.render, self.objective
        )
        return fitness
