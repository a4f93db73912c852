"""The adversarial patch (Brown et al., 2017), trained over random transformations."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.optim.adam import adam

from evo_attack.criteria import Goal
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import integers, uniform
from evo_attack.evolve.search import AttackSearch
from evo_attack.oracle.counting import Oracle
from evo_attack.oracle.gradients import differentiate
from evo_attack.proposals.places import patch_places

GREATEST_TURN = math.radians(22.5)
LIGHTING = 0.1
"""The greatest change of brightness, and of contrast."""
TRAINING_AREAS = (0.75, 1.2)
"""As multiples of the area at which the patch is judged."""
LEARNING_RATE = 0.15


def paste(
    patch: Tensor, images: Tensor, areas: Tensor, generator: Generator, mask: Tensor | None
) -> Tensor:
    """A (C, side, side) patch on each [0, 1] image, at a random place, turn and lighting."""
    count, _, height, width = images.shape
    down, across, turn, brightness, contrast = uniform(generator, 5, count, 1, 1)
    covered = (areas * height * width).view(count, 1, 1)
    radius = (covered / math.pi).sqrt()
    if mask is not None:
        side = min(math.ceil(2 * float(radius.max())), height, width)
        down, across = patch_places(mask, side, generator).T[:, :, None, None]
    rows = torch.arange(height, device=images.device)[:, None] + 0.5
    columns = torch.arange(width, device=images.device) + 0.5
    y = (rows - radius - down * (height - 2 * radius)) / radius
    x = (columns - radius - across * (width - 2 * radius)) / radius
    # The nearest pixels, so that the patch never covers more than its area.
    reach, most = x * x + y * y, int(covered.max())
    edge = reach.flatten(1).topk(most + 1, largest=False).values.gather(1, covered[:, 0].long())
    angle = (2 * turn - 1) * GREATEST_TURN
    cosine, sine = angle.cos(), angle.sin()
    grid = torch.stack([cosine * x + sine * y, cosine * y - sine * x], 3)
    laid = F.grid_sample(
        patch.expand(count, -1, -1, -1), grid, padding_mode="border", align_corners=False
    )
    gain, offset = (LIGHTING * (2 * draw[:, None] - 1) for draw in (contrast, brightness))
    lit = ((laid - 0.5) * (1 + gain) + 0.5 + offset).clamp(0, 1)
    inside = (reach < edge[:, :, None])[:, None]
    return lit.where(inside if mask is None else inside & mask, images)


def pasted_at(
    area: float, patch: Tensor, images: Tensor, generator: Generator, mask: Tensor | None = None
) -> Tensor:
    """`paste` for uint8 images, and one area."""
    pixels = images[0, 0].numel()
    area = (math.floor(area * pixels) + 0.5) / pixels
    areas = torch.full((len(images),), area, dtype=torch.float32, device=images.device)
    return paste(patch, images / 255, areas, generator, mask).mul(255).round().to(torch.uint8)


def train_patch(
    area: float,
    steps: int,
    images_per_step: int,
    oracle: Oracle,
    images: Tensor,
    mask: Tensor | None,
    goal: Goal,
    generator: Generator,
    state: dict[str, Tensor],
    on_step: Callable[[int], None],
) -> Tensor:
    """A (C, side, side) patch on the 8-bit grid, from uint8 images with a goal each.

    `state` is kept up to date for `on_step` to save. If it comes filled, training goes on from it.
    """
    channels, height, width = oracle.shape
    side = math.ceil(2 * math.sqrt(area * height * width / math.pi))
    least, most = (area * multiple for multiple in TRAINING_AREAS)
    if state:
        generator.set_state(state["generator"])
    else:
        start = 0.4 + 0.2 * uniform(generator, channels, side, side)
        state.update(
            patch=start, exp_avg=0 * start, exp_avg_sq=0 * start, step=torch.zeros((), device="cpu")
        )
    state.update(
        {name: state[name].to(oracle.device) for name in ("patch", "exp_avg", "exp_avg_sq")}
    )
    patch = state["patch"].requires_grad_()
    for step in range(int(state["step"]), steps):
        chosen = integers(generator, len(images), images_per_step)
        areas = least + (most - least) * uniform(generator, len(chosen))
        with torch.enable_grad():
            patched = paste(
                patch,
                images[chosen] / 255,
                areas,
                generator,
                mask if mask is None else mask[chosen],
            )
        nearness = partial(_nearness, goal[chosen])
        _, gradient = differentiate(oracle, patched, torch.zeros_like(chosen), nearness)
        slopes = list(torch.autograd.grad(patched, patch, gradient))
        # The function, since the Adam class spends seconds importing torch's compiler.
        adam(
            [patch.data], slopes, [state["exp_avg"]], [state["exp_avg_sq"]], [], [state["step"]],
            lr=LEARNING_RATE * (1 - step / steps), beta1=0.9, beta2=0.999, eps=1e-8,
            weight_decay=0, amsgrad=False, maximize=True,
        )  # fmt: skip
        patch.data.clamp_(0, 1)
        state["generator"] = generator.get_state()
        on_step(step)
    return (patch.detach() * 255).round() / 255


def _nearness(goal: Goal, scores: Tensor, part: slice) -> Tensor:
    return F.logsigmoid(goal[part].loss(scores))


class PatchTrial(AttackSearch):
    """One try per image, wherever the patch happens to land: it is not fitted to the image."""

    has_an_end = True

    def __init__(self, evaluator: AttackEvaluator, patch: Tensor, steep: bool) -> None:
        """`steep` says whether the patch's training had any gradient to follow."""
        super().__init__(evaluator)
        self.patch, self.area = patch, evaluator.threat.bound
        evaluator.evidence.add_preparation(steep)

    def generate(self) -> Tensor:
        return pasted_at(
            self.area, self.patch, self.evaluator.originals, self.generator, self.evaluator.mask
        )[:, None]

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return genes

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        self.evaluator.end_searches()
