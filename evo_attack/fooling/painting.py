"""Changes to whole images, repeated across tiles and mirrored.

A convolutional network adds up its evidence over all places, so one query that changes eight
copies of a motif gains several times what a single copy would.
"""

import math

import torch
from torch import Generator, Tensor

from evo_attack.evolve.operators import integers, polynomial_steps, uniform

RECTANGLE, ELLIPSE, BLUR, STRIPES = range(4)


def paint_shapes(images: Tensor, moves: Tensor, generator: Generator) -> Tensor:
    """One shape on each uint8 image, at any place and angle, by (N, settings) `Shapes.moves`."""
    pixels_at_once = 2**19 if images.device.type == "cpu" else 2**25
    size = max(1, pixels_at_once // math.prod(images.shape[2:]))
    parts = zip(images.split(size), moves.split(size), strict=True)
    return torch.cat([_painted(*part, generator) for part in parts])


def _painted(images: Tensor, moves: Tensor, generator: Generator) -> Tensor:
    count, channels, height, width = images.shape
    side, aspect, opacity, outline, contrast, tiling = moves.T[..., None, None]
    left, top, turn, jitter, phase = uniform(generator, 5, count, 1, 1)
    across = _offsets(width, left, tiling.abs())
    down = _offsets(height, top, tiling.abs()).mT
    radius = side * 2 ** (jitter - 1.5) * math.sqrt(height * width)
    long, short = (radius * aspect.sqrt()).clamp(min=0.75), (radius / aspect.sqrt()).clamp(min=0.75)
    cosine, sine = (math.pi * turn).cos(), (math.pi * turn).sin()
    along = (across * (cosine / long) + down * (sine / long)).square_()
    aside = down * (cosine / short) - across * (sine / short)
    stripes = (aside * 8).add_(2 * math.pi * phase).cos_().mul_(outline == STRIPES).clamp_(max=0)
    aside.square_()
    reach = along.maximum(aside).addcmul_(along.minimum(aside), (outline != RECTANGLE).float())
    hardness = torch.where(outline == BLUR, 1, 8)
    cover = reach.neg_().add_(1).mul_(hardness).clamp_(0, 1).mul_(stripes.add_(1))
    cover = cover.maximum(cover.flip(2).mul_(tiling < 0)).mul_(opacity)
    colour = uniform(generator, count, channels, 1, 1).sub_(0.5).mul_(contrast[:, None])
    colour = colour.add_(0.5).clamp_(0, 1).mul_(255)
    return images.float().lerp_(colour, cover[:, None]).round_().byte()


def _offsets(side: int, centre: Tensor, tiles: Tensor) -> Tensor:
    """(N, 1, side) each pixel's offset from the nearest copy of the centre."""
    places = (torch.arange(side, device=centre.device) + 0.5) / side
    return ((places * tiles - centre + 0.5) % 1 - 0.5) * (side / tiles)


def mutate_cells(
    images: Tensor, generator: Generator, count: int, grid: int, tiles: int, index: float
) -> Tensor:
    """Polynomial mutation of so many cells' colours, on a grid of `grid` cells along a tile."""
    genomes, channels, height, width = images.shape
    lines, down = _cells(height, grid, tiles, False, images.device)
    columns, across = _cells(width, grid, tiles, tiles > 1, images.device)
    chosen = integers(generator, down * across, genomes, 1, count).expand(-1, channels, -1)
    steps = polynomial_steps(generator, index, *chosen.shape).round_().short()
    change = steps.new_zeros(genomes, channels, down * across).scatter_add_(2, chosen, steps)
    change = change.view(genomes, channels, down, across)[..., columns].index_select(2, lines)
    return change.add_(images).clamp_(0, 255).byte()


def _cells(
    side: int, grid: int, tiles: int, mirrored: bool, device: torch.device
) -> tuple[Tensor, int]:
    """Along one axis: each pixel's cell, and the number of cells."""
    grid = max(1, min(grid, side // tiles))
    cells = (2 * torch.arange(side, device=device) + 1) * tiles * grid // (2 * side) % grid
    return (cells.minimum(grid - 1 - cells), (grid + 1) // 2) if mirrored else (cells, grid)
