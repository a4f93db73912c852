"""The loss of adversarial training, and the accuracies that judge it. All on [0, 1] floats."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from evo_attack.criteria import Goal, WrongClass
from evo_attack.evolve.operators import integers, uniform
from evo_attack.oracle.answers import Answers
from evo_attack.whitebox.sign_steps import random_start, sign_step
from evo_attack.whitebox.training_settings import Training

Scores = Callable[[Tensor], Tensor]


def pgd_steps(
    scores: Scores,
    images: Tensor,
    goal: Goal,
    start: Tensor,
    eps: float,
    size: float,
    steps: int,
) -> Tensor:
    """Towards the highest loss: no early stop and no rounding, unlike the attacks."""
    current = start
    for _ in range(steps):
        current = current.detach().requires_grad_()
        nearness = goal.loss(scores(current)).sum()
        (gradient,) = torch.autograd.grad(nearness, current, materialize_grads=True)
        current = sign_step(current.detach(), gradient, size, images, eps)
    return current


def _unscaled(labels: Tensor) -> Goal:
    return Goal(WrongClass(), labels=labels, sharpness=torch.ones_like(labels))


def fgsm(scores: Scores, images: Tensor, goal: Goal, eps: float) -> Tensor:
    return pgd_steps(scores, images, goal, images, eps, eps, 1)


def pgd(
    scores: Scores, images: Tensor, goal: Goal, eps: float, steps: int, generator: Generator
) -> Tensor:
    size = eps * (1.25 if steps == 1 else 2.5 / steps)
    return pgd_steps(scores, images, goal, random_start(images, eps, generator), eps, size, steps)


def weighted_inputs(
    scores: Scores,
    images: Tensor,
    labels: Tensor,
    method: Training,
    done: float,
    generator: Generator,
) -> list[tuple[float, Tensor]]:
    """The images of this step's loss, each with its weight. `done` runs from 0 to 1."""
    eps = float(method.eps) * (min(1, done / method.warm_up) if method.warm_up else 1)
    goal = _unscaled(labels)
    if method.mode == "plain":
        return [(1, images)]
    if method.mode == "mixed":
        return [(method.alpha, images), (1 - method.alpha, fgsm(scores, images, goal, eps))]
    if method.mode == "minmax" and method.steps == 1:
        return [(1, fgsm(scores, images, goal, eps))]
    steps = 1 if method.mode == "fast" else method.steps
    return [(1, pgd(scores, images, goal, eps, steps, generator))]


def learning_rate(method: Training, done: float) -> float:
    return method.learning_rate * min(done / 0.4, (1 - done) / 0.6)


def augmented(images: Tensor, method: Training, generator: Generator) -> Tensor:
    count, _, height, width = images.shape
    if method.mirror:
        images = images.flip(3).where(uniform(generator, count, 1, 1, 1) < 0.5, images)
    if method.shift:
        padded = F.pad(images, (method.shift,) * 4, "replicate")
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        top, left = integers(generator, 2 * method.shift + 1, 2, count)
        images = windows[torch.arange(count, device=images.device), :, top, left]
    return images


def accuracies(
    scores: Scores, batches: Iterable[tuple[Tensor, Tensor]], method: Training, generator: Generator
) -> dict[str, float]:
    """The FGSM figure ignores the clean one, so that label leaking shows; the PGD one does not."""
    eps, verdicts = float(method.eps), []
    for images, labels in batches:
        with torch.no_grad():
            clean = scores(images)
        goal, valid = _unscaled(labels), clean.isfinite().all(1)
        scaled = Goal.of(WrongClass(), Answers(clean, False, valid, clean), labels=labels)
        one_step = fgsm(scores, images, goal, eps)
        many_steps = pgd(scores, images, scaled, eps, method.judging_steps, generator)
        with torch.no_grad():
            right = [s.argmax(1) == labels for s in (clean, scores(one_step), scores(many_steps))]
        # Where the gradient is zero, neither attack has shown anything.
        right[1] &= (one_step != images).flatten(1).any(1)
        verdicts.append(torch.stack([right[0], right[1], right[0] & right[1] & right[2]]))
    rates = torch.cat(verdicts, 1).double().mean(1).tolist()
    return dict(zip(("clean_accuracy", "fgsm_accuracy", "pgd_accuracy"), rates, strict=True))
