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
from evo_attack.whitebox.gradients import usable_gradient, with_graph

Attack = Callable[[nn.Module, Tensor, Goal], Tensor]


class _OutOfBudget(Exception):
    pass


class ExternalSearch(AttackSearch):
    """Runs an attack that has a loop of its own, once, on all the images of a work unit.

    What it returns is rounded to 8 bits, brought within the threat, and judged as any candidate is.
    If a budget runs out first, the attack is stopped and its failures are inconclusive.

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

    has_an_end = True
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
        try:
            with torch.enable_grad():
                found = self.attack(
                    _CountedModel(evaluator).eval(), originals / 255, evaluator.goal
                )
        except (_OutOfBudget, QueriesExhausted) as stop:
            self.stopped_by = type(stop)
            evaluator.evidence.cut_short[evaluator.active] = True
            return originals[:, None]
        if not (
            isinstance(found, Tensor)
            and found.is_floating_point()
            and found.shape == originals.shape
        ):
            raise InputError(f"The attack must return [0, 1] images of {tuple(originals.shape)}.")
        evaluator.evidence.generation += 1
        found = _rounded(found.to(originals.device))
        found = found if evaluator.mask is None else found.where(evaluator.mask, originals)
        return evaluator.threat.project(originals, found, evaluator.bound)[:, None]

    def evaluate(self, genes: Tensor) -> Tensor:
        if self.stopped_by:
            return torch.full(genes.shape[:2], -torch.inf, device=genes.device)
        return super().evaluate(genes)

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return genes

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        self.evaluator.end_searches(self.stopped_by is not QueriesExhausted)


class _CountedModel(nn.Module):
    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__()
        self.evaluator = weakref.proxy(evaluator)  # the attack may keep this module for long
        # Libraries learn a model's device from its weights.
        self.weight = nn.Parameter(torch.zeros((), device=evaluator.oracle.device))

    def forward(self, images: Tensor) -> Tensor:
        evaluator, oracle, rows = self.evaluator, self.evaluator.oracle, self.evaluator.active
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
        evaluator.note_answers(rows, answers, goal, goal.margin(answers.scores))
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
