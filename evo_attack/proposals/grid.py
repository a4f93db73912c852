"""From a change to the 8-bit image that carries it."""

import torch
import torch.nn.functional as F
from torch import Tensor

SATURATION = 3


def shifted(images: Tensor, change: Tensor) -> Tensor:
    return images.short().add_(change).clamp_(0, 255).to(torch.uint8)


def blocked(images: Tensor) -> Tensor:
    """int8: 1 where a uint8 value can rise no further, and -1 where it can fall no further."""
    return (images == 255).view(torch.int8) - (images == 0).view(torch.int8)


def unit(changes: Tensor) -> Tensor:
    """Each at length 1, or 0 if it is nothing."""
    return F.normalize(changes.flatten(1), eps=1e-30).view_as(changes)


def saturated(directions: Tensor) -> Tensor:
    """Each within [-1, 1]. Only its weakest values fall short, since their signs are in doubt."""
    typical = directions.abs().flatten(1).mean(1).view(-1, *[1] * (directions.ndim - 1))
    return directions.div(typical).mul_(SATURATION).nan_to_num_(0).clamp_(-1, 1)


def onto_sphere(images: Tensor, directions: Tensor, eps: Tensor | float, rounds: int = 6) -> Tensor:
    """Each uint8 image moved along its direction, as far as eps allows on the 8-bit grid.

    `eps` is one length or (N, 1). With more `rounds` less of it is left unused.
    """
    pixels, radius = images.flatten(1).float(), eps * (255 * (1 - 1e-6))
    change = unit(directions).flatten(1).mul_(radius)
    darkest, brightest, tried = -pixels, 255 - pixels, torch.empty_like(pixels)

    def on_the_grid(scale: Tensor) -> Tensor:
        return torch.mul(change, scale, out=tried).round_().clamp_(darkest, brightest)

    scale, aim = torch.ones_like(pixels[:, :1]), 0.998 * radius
    fitting, too_long = scale / 8, scale * 8
    for left in reversed(range(rounds)):
        length = on_the_grid(scale).norm(dim=1, keepdim=True)
        fitting = scale.where(fits := length <= radius, fitting)
        if left:
            too_long, scale = too_long.where(fits, scale), scale * aim / length
            # Length is proportional to scale, unless most values are below one level: then bisect.
            scale = scale.where((scale > fitting) & (scale < too_long), (fitting * too_long).sqrt())
    # Rounding at most doubles a value, so the first `fitting`, never tried, fits too.
    return on_the_grid(fitting).add_(pixels).to(torch.uint8).view_as(images)
