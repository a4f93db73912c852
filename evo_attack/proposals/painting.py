"""Setting single pixels, and the corners of the colour cube."""

import torch
from torch import Tensor


def corner_colours(channels: int, device: torch.device) -> Tensor:
    """(2^channels, channels) uint8. Bit c of a corner's index says whether channel c is full."""
    corners = torch.arange(2**channels, device=device)[:, None]
    return ((corners >> torch.arange(channels, device=device)) & 1).to(torch.uint8) * 255


def spread_colours(numbers: Tensor, channels: int) -> Tensor:
    """(..., channels) uint8: every colour once, from mid-grey on, and any first few far apart."""
    # Odd steps visit every colour. These are near the golden ratio and its kin for three axes.
    start, step = (0x80, 159) if channels == 1 else (0x808080, 0xD1AB8D)
    shifts = 8 * torch.arange(channels, device=numbers.device)
    return ((start + step * numbers[..., None]) >> shifts & 255).to(torch.uint8)


def paint(images: Tensor, positions: Tensor, colours: Tensor) -> Tensor:
    """Set (N, k) flat positions of contiguous images to (N, k, C) colours, in place.

    Where a position comes twice the later colour holds, on every device.
    """
    channels = images.shape[1]
    if positions.shape[1] > 1:
        ordered, order = positions.sort(dim=1, stable=True)
        last = order.gather(1, torch.searchsorted(ordered, positions.contiguous(), right=True) - 1)
        colours = colours.gather(1, last[:, :, None].expand(-1, -1, channels))
    images.flatten(2).scatter_(2, positions[:, None].expand(-1, channels, -1), colours.mT)
    return images
