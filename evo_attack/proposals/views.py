"""Images as a surrogate is shown them: at its size, and each time distorted in another way.

A change that works on all such views does not lean on one network's grid, and so transfers. A
view is a pair of matrices, so its way back is exact, and the same in every run on a GPU.
"""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from evo_attack.data.image_format import Shape
from evo_attack.evolve.operators import normal, uniform

ZOOMS = (0.8, 1.3)
STRETCH, WARP, KNOTS = 0.1, 0.2, 5
"""The spread of the logarithm of the zoom: between the axes, and along each."""
MOST_FADING = 0.4
LUMA = (0.299, 0.587, 0.114)


class Views:
    """One for each of N images. Those of `strength` 0 are only brought to the surrogate's shape."""

    def __init__(self, shape: Shape, wanted: Shape, strength: Tensor, generator: Generator) -> None:
        strength, (least, most) = strength[:, None], map(math.log, ZOOMS)
        zoom, fading, mirroring = uniform(generator, 3, len(strength), 1)
        zoom, stretch = least + zoom * (most - least), STRETCH * normal(generator, len(strength), 1)
        down, across = (
            _resampling(shape[axis], wanted[axis], scale * strength, strength, generator)
            for axis, scale in ((1, zoom + stretch), (2, zoom - stretch))
        )
        # Grey images are mostly of writing, which a mirror changes.
        mirrored = (mirroring < strength / 2)[:, :, None] & (shape[0] == 3)
        self._down = down.mul_((1 - MOST_FADING * fading * strength)[:, :, None])[:, None]
        self._across = across.flip(1).where(mirrored, across)[:, None]
        self._channels = shape[0], wanted[0]
        self._luma = torch.tensor(LUMA, device=generator.device).view(3, 1, 1)

    def of(self, images: Tensor) -> Tensor:
        """From [0, 1] images. What lies beyond their edges has their mean colour."""
        if self._channels == (3, 1):
            images = (images * self._luma).sum(1, keepdim=True)
        mean = images.mean((2, 3), keepdim=True)
        views = (self._down @ (images - mean) @ self._across.mT).add_(mean).clamp_(0, 1)
        return views.expand(-1, self._channels[1], -1, -1)

    def back(self, gradients: Tensor) -> Tensor:
        """From gradients with respect to the views, those with respect to the images."""
        if self._channels == (1, 3):
            gradients = gradients.sum(1, keepdim=True)
        gradients = self._down.mT @ gradients @ self._across
        return gradients * self._luma if self._channels == (3, 1) else gradients


def _resampling(
    length: int, wanted: int, log_zoom: Tensor, strength: Tensor, generator: Generator
) -> Tensor:
    """(N, wanted, length) weights, which interpolate linearly and average when they reduce."""
    count, zoom = len(strength), log_zoom.exp()
    knots = (WARP * strength * normal(generator, count, KNOTS)).exp_()
    widths = F.interpolate(knots[:, None], wanted, mode="linear")[:, 0]
    centres = (widths.cumsum(1) - widths / 2) / widths.sum(1, keepdim=True)
    sources = (centres - (1 - zoom) * uniform(generator, count, 1))[:, :, None] / zoom[:, :, None]
    offsets = sources * length - 0.5 - torch.arange(length, device=generator.device)
    weights = offsets.abs_().div_(-max(1, length / wanted)).add_(1).clamp_(min=0)
    inside = (sources >= 0) & (sources <= 1)
    return weights.mul_(inside / weights.sum(2, keepdim=True).clamp_(min=1e-6))
