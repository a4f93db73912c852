"""Gradient steps, projected onto k pixels in corner colours.

A full-range change to one pixel is far from linear, so the gradient only proposes. Its proposals
enter the same pixel-swapping search that the query-only attack uses, which keeps a step if the
answer improves. That fools many more images than following the gradient of a relaxed mask.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from evo_attack.blackbox.pixel_swaps import FewPixels
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.whitebox.gradients import evaluate_with_gradient

MOMENTUM = 0.8
LINEAR_WEIGHT = 2.0
ENERGY_WEIGHT = 1.0
BLUR = 3


class SparseGradient(FewPixels):
    """Each generation's first child also gives its gradient."""

    per_search = (*FewPixels.per_search, "originals", "momentum", "energy")
    falls_back_on_labels = False

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        self.originals = evaluator.originals / 255
        self.momentum = torch.zeros_like(self.originals)
        self.energy = torch.zeros_like(self.originals[:, :1])

    def draw(self, count: int, bias: Tensor | float = 0) -> tuple[Tensor, Tensor]:
        """Favours the genes that gain most if the model is linear, and steep neighbourhoods."""
        slopes, pixels = self.momentum.flatten(2), self.originals.flatten(2)
        gains = (self.corners / 255) @ slopes - (slopes * pixels).sum(1, keepdim=True)
        # Large gains count only by their root: no model is that linear.
        gains = _unit_rms(gains)
        gains.mul_(gains.square().add_(4).rsqrt_().sqrt_()).mul_(2**0.5 * LINEAR_WEIGHT)
        steepness = F.avg_pool2d(self.energy, BLUR, 1, BLUR // 2).flatten(1).add_(1e-3).log_()
        return self.map.draw(
            count, self.queries, self.hopeless, bias + ENERGY_WEIGHT * steepness, gains
        )

    def evaluate(self, genes: Tensor) -> Tensor:
        first, gradient = evaluate_with_gradient(self.evaluator, genes[:, 0], self.toolbox.render)
        self.remember(gradient)
        return torch.cat([first, super().evaluate(genes[:, 1:])], 1)

    def remember(self, gradient: Tensor) -> None:
        gradient = _unit_rms(gradient)
        self.momentum.lerp_(gradient, 1 - MOMENTUM)
        self.energy.lerp_(gradient.square().mean(1, keepdim=True), 1 - MOMENTUM)


def _unit_rms(values: Tensor) -> Tensor:
    flat = values.flatten(1)
    rms = flat.norm(dim=1, keepdim=True).div_(flat.shape[1] ** 0.5)
    return (flat / rms.clamp_(min=1e-30)).view_as(values)
