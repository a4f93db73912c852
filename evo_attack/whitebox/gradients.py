"""Gradients with respect to images, counted and batched by the oracle like any query."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Generator, Tensor

from evo_attack.answers import Answers
from evo_attack.errors import InputError, ModelError, is_out_of_memory
from evo_attack.evolve.referee import Referee
from evo_attack.evolve.search import Search
from evo_attack.goals import Goal
from evo_attack.methods import Method
from evo_attack.oracle import Oracle, Score

Objective = Callable[[Tensor, slice], Tensor]
"""Maps the scores of a slice of the images to one value each, higher being nearer the goal."""


def no_gradients(method: Method, reason: str) -> InputError:
    twin = method.query_only_twin or ""
    return InputError(
        f"{type(method).__name__} needs gradients, but {reason}. The query-only method for this "
        f"threat is {twin} (evo-attack {twin.lower()})."
    )


def differentiate(
    oracle: Oracle, method: Method, images: Tensor, rows: Tensor, objective: Objective
) -> tuple[Answers, Tensor]:
    """The answers to uint8 or [0, 1] images, and the objective's gradient on the [0, 1] scale."""
    gradient = torch.zeros_like(images, dtype=torch.float32)

    @torch.enable_grad()
    def with_backward_pass(score: Score, batch: Tensor, start: int) -> Tensor:
        part = slice(start, start + len(batch))
        inputs = (batch / 255 if batch.dtype == torch.uint8 else batch.detach()).requires_grad_()
        try:
            outputs = score(inputs)
            if outputs.requires_grad:
                total = objective(oracle.read(outputs).scores, part).sum()
                gradient[part] = torch.autograd.grad(total, inputs, materialize_grads=True)[0]
        except RuntimeError as error:
            if is_out_of_memory(error) or "grad" not in str(error):
                raise ModelError(str(error)) from error
            raise no_gradients(
                method, f"the model refuses them ({error.__cause__ or error})"
            ) from error
        # A constant model has no graph either, and its zero gradient is the truth.
        if not outputs.requires_grad and (outputs != outputs[0]).any():
            raise no_gradients(method, "the model's outputs carry none")
        return outputs.detach()

    answers = oracle.read(oracle.outputs(images, rows, with_backward_pass))
    return answers, gradient.nan_to_num_(0, 0, 0)


class GradientSearch(Search):
    """One candidate per search and generation. Its answer comes with its `gradient`."""

    per_search: ClassVar[tuple[str, ...]] = ("originals",)

    def __init__(self, method: Method, referee: Referee, generator: Generator) -> None:
        super().__init__(referee, generator)
        self.method = method
        self.originals = referee.originals[referee.active] / 255

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return (genes * 255).round_().to(torch.uint8)

    def objective(self, goal: Goal, scores: Tensor) -> Tensor:
        """It has the direction of the cross-entropy's gradient, and never saturates."""
        return goal.odds(scores) if goal.confidence is None else goal.fitness(scores)

    def evaluate(self, genes: Tensor) -> Tensor:
        """The gradient is taken at the 8-bit candidate, so one pass serves both purposes."""
        referee = self.referee
        wanted = torch.ones(genes.shape[:2], dtype=torch.bool, device=genes.device)
        asked = referee.oracle.grant(referee.active, wanted, referee.reserve).nonzero()[:, 0]
        rows = referee.active[asked]
        candidates = self.toolbox.render(referee.originals[rows], genes[asked, 0])
        goal = referee.goal[rows]
        answers, gradient = differentiate(
            referee.oracle,
            self.method,
            candidates,
            rows,
            lambda s, part: self.objective(goal[part], s),
        )
        referee.consider(candidates, rows, answers)
        referee.saw_gradient[rows] |= (gradient != 0).flatten(1).any(1)
        self.gradient = torch.zeros_like(self.originals).index_copy_(0, asked, gradient)
        fitness = torch.full(wanted.shape, -torch.inf, device=genes.device)
        fitness[asked, 0] = goal.fitness(answers.scores).float().where(answers.valid, -torch.inf)
        return fitness
