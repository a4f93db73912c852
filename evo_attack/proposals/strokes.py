"""The move that the noise and patch searches share: a rectangle filled with a plane wave.

Models differ widely in the frequencies and colours that they respond to, but each is much the
same from image to image. So the choice of texture is learned from all of a unit's answers
together, and the choice of place from each image's own.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from evo_attack.data.image_format import Shape
from evo_attack.evolve.deap_adapters import StockOperator
from evo_attack.evolve.operators import integers, normal, uniform, weighted_draw
from evo_attack.evolve.search import PerSearch
from evo_attack.proposals.places import Places

BAND_EDGES = (0, 0.015, 0.03, 0.06, 0.14, 0.25, 0.38, 0.55, 0.7)
"""Cycles per pixel. The last band is a chequerboard."""
EXPONENT = 2.0
MEMORY = 2000
"""About how many answers the choice of texture remembers."""

STOCK = 512
"""How many waves of each texture are made in advance: choosing one is quicker than making it."""

# The columns of a stroke. OWNER is the search's place among those still running.
OWNER, ROW, COLUMN, HEIGHT, WIDTH, DOWN, ACROSS, INVERTED, TEXTURE, PHASE, FLIPS = range(11)
CENTRE, SIZE, FREQUENCY = (slice(first, first + 2) for first in (ROW, HEIGHT, DOWN))


class Strokes(PerSearch):
    per_search: tuple[str, ...] = ("places", "sums")

    def __init__(
        self,
        searches: int,
        shape: Shape,
        generator: Generator,
        centre_weight: float = 1.2,
        mask: Tensor | None = None,
    ) -> None:
        self.channels, self.height, self.width = shape
        self.generator, device = generator, generator.device
        self.places = Places(searches, shape[1:], generator, centre_weight, mask)
        self.mask = None if mask is None else mask.view(torch.int8)
        if mask is not None:
            self._scale = mask.float().mean((2, 3), keepdim=True)[:, 0].sqrt()
            self.per_search += ("mask", "_scale")
        self._stock = _stock_of_waves(shape, generator)
        self._one_hot = torch.eye(len(self._stock), device=device)
        self._sides = torch.tensor(shape[1:], device=device).float()
        self._steps = torch.arange(max(shape[1:]), device=device).float()
        # By INVERTED: the sign of each channel. The last row, for -1, is grey.
        self._colours = 1 - 2 * torch.eye(self.channels + 1, self.channels, device=device)
        self._colours = self._colours.to(torch.int8)[:, :, None, None]
        # A coloured flip inverts its one channel, and a grey flip all of them.
        self._flips = torch.cat([self._colours[:-1], -self._colours[-1:]])
        # Rewards and their number: by texture, and by search.
        self._tallies = torch.zeros(2, len(self._stock), device=device)
        self.sums = torch.zeros(searches, 1, 2, device=device)

    def draw(self, brood: int, area: float, flips: float = 0) -> Tensor:
        """(searches, brood, 11) strokes of about `area`, a share of what may change.

        A share `flips` of them inverts what is there in place of painting a texture.
        """
        searches, device = len(self.sums), self.generator.device
        texture, wave, phase, flip = uniform(self.generator, 4, searches, brood, 1)
        odds = torch.div(*(self._tallies + 3)).pow_(EXPONENT).add_(0.01)
        waves = self._stock[weighted_draw(odds, texture), (wave * STOCK).long()][:, :, 0]
        owner = torch.arange(searches, device=device).view(-1, 1, 1).expand_as(phase)
        strokes = torch.cat([owner, self.places.draw(brood), waves, phase, flip.lt_(flips)], 2)
        if self.mask is not None:
            strokes[:, :, SIZE] *= self._scale
        strokes[:, :, SIZE].mul_(math.sqrt(area * self.height * self.width)).round_().clamp_(min=1)
        return strokes

    def draw_by_deap(
        self, stock: StockOperator, brood: int, area: float, flips: float = 0
    ) -> Tensor:
        """It varies fresh strokes: centre, sides, frequencies and phase, each within [0, 1]."""
        strokes = self.draw(brood, area, flips)
        sides, frequency = strokes[:, :, SIZE] / self._sides, strokes[:, :, FREQUENCY] + 0.5
        genes = torch.cat([strokes[:, :, CENTRE], sides, frequency, strokes[:, :, PHASE, None]], 2)
        centre, sides, frequency, phase = stock.mutate(genes.clamp(0, 1)).clamp(0, 1).split(2, 2)
        strokes[:, :, CENTRE], strokes[:, :, SIZE] = (
            centre,
            (sides * self._sides).round().clamp(min=1),
        )
        strokes[:, :, FREQUENCY], strokes[:, :, PHASE] = frequency - 0.5, phase[:, :, 0]
        return strokes

    def windows(self, strokes: Tensor) -> Tensor:
        """int8 (N, 1, H, W), 1 within each of the (N, 11) strokes and 0 elsewhere."""
        size = strokes[:, SIZE].minimum(self._sides)
        start = (strokes[:, CENTRE] * self._sides).sub_(size, alpha=0.5).round_()
        offsets = self._steps - start.clamp_(min=0).minimum(self._sides - size)[..., None]
        inside = (offsets >= 0).logical_and_(offsets < size[..., None]).view(torch.int8)
        window = torch.mul(*self._rows_and_columns(inside))
        return window if self.mask is None else window * self.mask[strokes[:, OWNER].long()]

    def phases(self, strokes: Tensor) -> Tensor:
        """int8 (N, 1, H, W), in 256ths of a cycle. Whole cycles drop out as the sum overflows."""
        cycles = torch.addcmul(
            strokes[:, PHASE, None, None], strokes[:, FREQUENCY, None], self._steps
        )
        return torch.add(*self._rows_and_columns(cycles.mul_(256).int().to(torch.int8)))

    def waves(self, strokes: Tensor, windows: Tensor) -> Tensor:
        """(N, 1, H, W): each stroke's cosine within its window, and 0 elsewhere."""
        return self.phases(strokes).float().mul_(math.tau / 256).cos_().mul_(windows)

    def colours(self, strokes: Tensor) -> Tensor:
        """int8 (N, C, 1, 1), the sign of each channel."""
        return self._colours[strokes[:, INVERTED].long()]

    def painted(self, signs: Tensor, strokes: Tensor) -> Tensor:
        """int8 (N, C, H, W) signs, each after its stroke."""
        inverted, window = strokes[:, INVERTED].long(), self.windows(strokes)
        texture = self.phases(strokes).bitwise_or_(1).sign_().mul_(window) * self._colours[inverted]
        # Of the texture and its negative, take the one that changes more.
        agreement = (
            (texture * signs).sum(1, True, dtype=torch.int8).sum((2, 3), True, dtype=torch.int32)
        )
        flips = strokes[:, FLIPS, None, None, None].to(torch.int8)
        direction = agreement.sign_().bitwise_or_(1).to(torch.int8).mul_(flips - 1)
        kept = (self._flips[inverted] * flips).sub_(1)
        return texture.mul_(direction).add_(signs).addcmul_(signs * window, kept)

    def learn(self, strokes: Tensor, rewards: Tensor, known: Tensor) -> None:
        """Take in the `known` (searches, offspring) rewards, zero or more on any scale."""
        lessons = torch.stack([rewards.masked_fill(~known, 0), known], 2)
        self.sums = self.sums + lessons.sum(1, keepdim=True)
        total, answers = self.sums.unbind(2)
        # Rewards become multiples of the search's mean, and teach nothing while that is zero.
        lessons[:, :, 0].mul_(answers).div_(total).nan_to_num_(0).clamp_(max=8)
        lessons[:, :, 1].mul_(total.sign())
        self.places.learn(strokes[:, :, CENTRE], lessons)
        strokes, lessons = strokes.flatten(0, 1), lessons.flatten(0, 1)
        painted = lessons.addcmul_(lessons, strokes[:, FLIPS, None], value=-1)
        fade = max(0.97, 1 - len(strokes) / MEMORY)
        self._tallies.addmm_(painted.T, self._one_hot[strokes[:, TEXTURE].long()], beta=fade)

    def likely_slopes(self) -> Tensor:
        """(searches, 1, H, W) sizes of about 1, from what the strokes have found at each place."""
        sizes = self.places.odds().sqrt_()[:, None]
        sizes = sizes.div_(sizes.mean((2, 3), True))
        if sizes.shape[2:] != (self.height, self.width):
            sizes = F.interpolate(sizes, (self.height, self.width))
        return sizes if self.mask is None else sizes.mul_(self.mask)

    def _rows_and_columns(self, lines: Tensor) -> tuple[Tensor, Tensor]:
        """From (N, 2, longest side), two tensors that broadcast to (N, 1, H, W)."""
        return lines[:, :1, : self.height, None], lines[:, 1:, None, : self.width]


def band_edges(side: int) -> list[float]:
    """Bands too slow to show within the image are one band, which is nearly flat."""
    return [0, *(edge for edge in BAND_EDGES[1:] if edge * side > 1.5 or edge > 0.3)]


def _stock_of_waves(shape: Shape, generator: Generator) -> Tensor:
    """(textures, STOCK, 6): the columns from HEIGHT to TEXTURE, with sides of about 1."""
    channels, device = shape[0], generator.device
    bands = list(pairwise(band_edges(max(shape[1:]))))
    slowest, fastest = torch.tensor(bands * min(channels, 2), device=device).T[:, :, None]
    size = (len(slowest), STOCK)
    texture = torch.arange(len(slowest), device=device)[:, None].expand(size)
    speed, turn = uniform(generator, 2, *size)
    frequency = slowest.lerp(fastest, speed)
    # Above half a cycle per pixel there is room only near the diagonals.
    diagonal = 0.25 + (turn > 0.5) / 2 + (turn % 0.5 - 0.25) / 3
    angle = math.pi * turn.where(frequency < 0.55, diagonal)
    down, across = ((frequency * part).clamp(-0.5, 0.5) for part in (angle.sin(), angle.cos()))
    inverted = integers(generator, channels, *size).where(texture >= len(bands), -1)
    sides = (normal(generator, 2, *size) / 4).exp()
    return torch.stack([*sides, down, across, inverted, texture], 2)
