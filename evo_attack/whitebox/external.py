"""Another library's attack as a search: it gets a model that counts and caps what it is asked."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from evo_attack.criteria import Goal
from evo_attack.errors import InputError, QueriesExhausted, Unsupported
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.search import AttackSearch
from evo_attack.oracle.counting import Score
from evo_attack.oracle.gradients import with_graph
from evo_attack.whitebox.gradients import NEEDS_GRADIENTS, usable_gradient

Attack = Callable[[nn.Module, Tensor, Goal], Tensor]
STRETCHES = (1, 1.25, 2, 16)
"""A change that barely fools may vanish as it is rounded, so longer ones are tried after it."""


class _OutOfBudget(Exception):
    pass


class ExternalSearch(AttackSearch):
    """Runs an attack that has a loop of its own, once, on all the images of a work unit.

    What it returns is rounded to 8 bits, brought within the threat, and judged as any candidate is.
    Where that fails, the same change is tried at greater lengths. If a budget runs out first, the
    attack is stopped and its failures are inconclusive.

    Args:
        evaluator: The one that `Method.make_search` was given.
        attack: Takes a torch module, [0, 1] images and their `Goal`, and returns [0, 1] images.
            The module has gradients if the method `needs_gradients`. Otherwise it rounds each
            image to 8 bits, and any that fools counts. If it is sent fewer or more images than
            the attack was given, each is charged to the original that it is nearest to.
        any_criterion: Whether the attack follows `goal.loss` or `goal.fitness`.

    Raises:
        Unsupported: For a criterion other than a wrong or a target class, unless `any_criterion`.

    Example:
        >>> class Darken(ea.Method):
        ...     threat = ea.LinfThreat(0.1)
        ...
        ...     def make_search(self, evaluator):
        ...         return ea.ExternalSearch(evaluator, lambda model, images, goal: images - 0.1)
    """

    per_search = ("change", "latest")
    has_an_end = True
    tries = 0
    stopped_by: type[Exception] | None = None

    def __init__(
        self, evaluator: AttackEvaluator, attack: Attack, any_criterion: bool = False
    ) -> None:
        super().__init__(evaluator)
        if not (any_criterion or evaluator.goals.by_top_class):
            raise Unsupported(
                f"This attack aims at the top class, not at {evaluator.goals.criterion}."
            )
        self.attack = attack

    def generate(self) -> Tensor:
        evaluator, originals = self.evaluator, self.evaluator.originals
        if self.stopped_by is QueriesExhausted:  # now that its successes have been confirmed
            raise QueriesExhausted
        if self.tries == 0:
            self.change, self.latest = self._attacked(originals / 255), originals
        found = _rounded(originals / 255 + STRETCHES[self.tries] * self.change)
        found = found if evaluator.mask is None else found.where(evaluator.mask, originals)
        return evaluator.threat.project(originals, found, evaluator.bound)[:, None]

    def _attacked(self, images: Tensor) -> Tensor:
        """The attack's change to them."""
        evaluator = self.evaluator
        try:
            with torch.enable_grad():
                found = self.attack(_CountedModel(evaluator).eval(), images.clone(), evaluator.goal)
        except (_OutOfBudget, QueriesExhausted) as stop:
            self.stopped_by = type(stop)
            evaluator.evidence.cut_short[evaluator.active] = True
            return torch.zeros_like(images)
        if not (
            isinstance(found, Tensor) and found.is_floating_point() and found.shape == images.shape
        ):
            raise InputError(f"The attack must return [0, 1] images of {tuple(images.shape)}.")
        evaluator.evidence.generation += 1
        return found.detach().to(images) - images

    def evaluate(self, genes: Tensor) -> Tensor:
        if self.stopped_by:
            return torch.full(genes.shape[:2], -torch.inf, device=genes.device)
        is_new = (genes[:, 0] != self.latest).flatten(1).any(1, keepdim=True) | (self.tries == 0)
        fitness = self.evaluator.evaluate(genes, self.toolbox.render, is_new)
        self.latest = genes[:, 0]
        return fitness

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return genes

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        self.tries += 1
        self.evaluator.end_searches(self.stopped_by is _OutOfBudget or self.tries == len(STRETCHES))


class _CountedModel(nn.Module):
    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__()
        self.evaluator = weakref.proxy(evaluator)  # the attack may keep this module for long
        # Libraries learn a model's device from its weights.
        self.weight = nn.Parameter(torch.zeros((), device=evaluator.oracle.device))

    def forward(self, images: Tensor) -> Tensor:
        evaluator, oracle, rows = self.evaluator, self.evaluator.oracle, self.evaluator.active
        if images.requires_grad and torch.is_grad_enabled() and not evaluator.gradients:
            raise InputError(NEEDS_GRADIENTS)
        images = images.to(oracle.device, torch.float32)
        if len(images) != len(rows):
            distances = torch.cdist(
                images.detach().flatten(1), evaluator.originals.flatten(1) / 255
            )
            rows = rows[distances.argmin(1)]
        # The image that the attack returns has yet to be asked about, and confirmed.
        kept_back = 1 + evaluator.reserve
        after = oracle.spent.index_add(0, rows, torch.ones_like(rows))[rows] + kept_back
        if (after > oracle.budget).any():
            raise _OutOfBudget
        if len(rows) + kept_back * len(evaluator.active) > oracle.left_in_run:
            raise QueriesExhausted
        if evaluator.masks is not None:
            images = images.where(evaluator.masks[rows], evaluator.images[rows] / 255)
        goal = evaluator.goals[rows]
        evaluator.evidence.generation += 1
        if evaluator.gradients:
            scores = _Pass.apply(images, evaluator, rows)
        else:
            answers = oracle.ask(candidates := _rounded(images), rows)
            evaluator.consider(candidates, rows, answers, goal)
            evaluator.note_first_successes()
            scores = answers.scores.clone()
        return goal.shaped(scores)


class _Pass(torch.autograd.Function):
    """Its backward pass reaches the images alone, so that the user's weights get no gradients."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, evaluator: AttackEvaluator, rows: Tensor) -> Tensor:
        oracle, graphs = evaluator.oracle, list[tuple[int, Tensor, Tensor]]()

        def keeping_graph(score: Score, batch: Tensor, start: int) -> Tensor:
            inputs = batch.detach().clone().requires_grad_()
            return with_graph(
                score, inputs, lambda out: graphs.append((start, inputs, oracle.read(out).scores))
            )

        answers = oracle.read(oracle.outputs(images.detach(), rows, keeping_graph))
        goal = evaluator.goals[rows]
        evaluator.note_answers(rows, answers, goal, margin := goal.margin(answers.scores))
        # An image that fools only before it is rounded is no success, but nor is the model robust.
        within = evaluator.threat.contains(
            evaluator.images[rows], _rounded(images), evaluator.threat.bound, None
        )
        evaluator.evidence.fooled_once.index_add_(0, rows, within & answers.valid & (margin > 0))
        ctx.graphs, ctx.evaluator, ctx.rows = graphs, evaluator, rows
        return answers.scores.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        gradient = upstream.new_zeros(
            len(upstream), *ctx.evaluator.oracle.shape, dtype=torch.float32
        )
        for start, inputs, scores in ctx.graphs:
            part = slice(start, start + len(inputs))
            gradient[part] = torch.autograd.grad(
                scores, inputs, upstream[part], retain_graph=True, materialize_grads=True
            )[0]
        return usable_gradient(ctx.evaluator, ctx.rows, gradient), None, None


def _rounded(images: Tensor) -> Tensor:
    return (images.detach().nan_to_num() * 255).round_().clamp_(0, 255).to(torch.uint8)
