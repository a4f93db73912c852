"""The loss of adversarial training, and the accuracies that judge it. All on [0, 1] floats."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from evo_attack.criteria import Goal, WrongClass
from evo_attack.evolve.operators import integers, uniform
from evo_attack.oracle.answers import Answers
from evo_attack.whitebox.sign_steps import random_start, sign_step
from evo_attack.whitebox.training_settings import Training

Scores = Callable[[Tensor], Tensor]
Loss = Callable[[Tensor], Tensor]
"""Maps (N, classes) scores to the (N,) values that an attack raises."""
TRADES_START = 0.001
"""The divergence has no slope at the image itself, so its attack starts this far away."""


def pgd_steps(
    scores: Scores, images: Tensor, loss: Loss, start: Tensor, eps: float, steps: int, size: float
) -> Tensor:
    """Towards the highest loss: no early stop and no rounding, unlike the attacks."""
    current = start
    for _ in range(steps):
        current = current.detach().requires_grad_()
        nearness = loss(scores(current)).sum()
        (gradient,) = torch.autograd.grad(nearness, current, materialize_grads=True)
        current = sign_step(current.detach(), gradient, size, images, eps)
    return current


def _unscaled(labels: Tensor) -> Loss:
    return Goal(WrongClass(), labels=labels, sharpness=torch.ones_like(labels)).loss


def _step_size(eps: float, steps: int) -> float:
    return eps * (1.25 if steps == 1 else 2.5 / steps)


def divergence(clean: Tensor, scores: Tensor) -> Tensor:
    """(N,) Kullback-Leibler divergences of the clean prediction from the other."""
    return F.kl_div(
        scores.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True
    ).sum(1)


def fgsm(scores: Scores, images: Tensor, loss: Loss, eps: float) -> Tensor:
    return pgd_steps(scores, images, loss, images, eps, 1, eps)


def pgd(
    scores: Scores, images: Tensor, loss: Loss, eps: float, steps: int, generator: Generator
) -> Tensor:
    start = random_start(images, eps, generator)
    return pgd_steps(scores, images, loss, start, eps, steps, _step_size(eps, steps))


def attacked(
    scores: Scores,
    images: Tensor,
    labels: Tensor,
    method: Training,
    done: float,
    generator: Generator,
) -> Tensor:
    """The images after the mode's inner attack. `done` runs from 0 to 1."""
    eps = float(method.eps) * (min(1, done / method.warm_up) if method.warm_up else 1)
    mode, steps = method.mode, 1 if method.mode == "fast" else method.steps
    if mode in ("plain", "fooling"):
        return images
    if mode == "mixed" or (mode == "minmax" and steps == 1):
        return fgsm(scores, images, _unscaled(labels), eps)
    if mode != "trades":
        return pgd(scores, images, _unscaled(labels), eps, steps, generator)
    with torch.no_grad():
        loss = partial(divergence, scores(images))
    start = random_start(images, TRADES_START, generator)
    return pgd_steps(scores, images, loss, start, eps, steps, _step_size(eps, steps))


def training_loss(
    scores: Scores, images: Tensor, attacked: Tensor, labels: Tensor, method: Training
) -> Tensor:
    if method.mode not in ("mixed", "trades"):
        return F.cross_entropy(scores(attacked), labels)
    clean, changed = scores(images), scores(attacked)
    clean_loss = F.cross_entropy(clean, labels)
    if method.mode == "trades":
        return clean_loss + method.beta * divergence(clean, changed).mean()
    return method.alpha * clean_loss + (1 - method.alpha) * F.cross_entropy(changed, labels)


def passes_per_image(method: Training) -> int:
    """There and back, in one epoch."""
    by_mode = {"plain": 1, "fooling": 1, "fast": 2, "mixed": 3, "minmax": method.steps + 1}
    return by_mode.get(method.mode, method.steps + 2)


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
        valid = clean.isfinite().all(1)
        scaled = Goal.of(WrongClass(), Answers(clean, False, valid, clean), labels=labels)
        one_step = fgsm(scores, images, _unscaled(labels), eps)
        many_steps = pgd(scores, images, scaled.loss, eps, method.judging_steps, generator)
        with torch.no_grad():
            right = [s.argmax(1) == labels for s in (clean, scores(one_step), scores(many_steps))]
        # Where the gradient is zero, neither attack has shown anything.
        right[1] &= (one_step != images).flatten(1).any(1)
        verdicts.append(torch.stack([right[0], right[1], right[0] & right[1] & right[2]]))
    rates = torch.cat(verdicts, 1).cpu().double().mean(1).tolist()
    return dict(zip(("clean_accuracy", "fgsm_accuracy", "pgd_accuracy"), rates, strict=True))
