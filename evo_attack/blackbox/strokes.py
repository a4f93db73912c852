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

from evo_attack.blackbox.places import Places
from evo_attack.evolve.operators import integers, normal, uniform
from evo_attack.evolve.search import PerSearch
from evo_attack.image_format import Shape

BAND_EDGES = (0, 0.015, 0.03, 0.06, 0.14, 0.25, 0.38, 0.55, 0.7)
"""Cycles per pixel. The last band is a chequerboard."""
GREED = 2.0
MEMORY = 2000
"""About how many answers the choice of texture remembers."""

# The columns of a stroke. OWNER is the search's place among those still running.
OWNER, ROW, COLUMN, HEIGHT, WIDTH, DOWN, ACROSS, PHASE, INVERTED, TEXTURE, FLIPS = range(11)


class Strokes(PerSearch):
    per_search = ("places", "total", "answers")

    def __init__(
        self, searches: int, shape: Shape, generator: Generator, centre_weight: float = 1.2
    ) -> None:
        self.channels, self.height, self.width = shape
        self.generator, device = generator, generator.device
        self.places = Places(searches, shape[1:], generator, centre_weight)
        # Bands too slow to show within the image are one band, which is nearly flat.
        edges = [0, *(edge for edge in BAND_EDGES[1:] if edge * max(shape[1:]) > 1.5 or edge > 0.3)]
        self._bands = torch.tensor(list(pairwise(edges)), device=device)
        textures = len(self._bands) * (1 if self.channels == 1 else 2)
        self._reward, self._weight = torch.zeros(2, textures, device=device)
        self.total, self.answers = torch.zeros(2, searches, device=device)

    def draw(self, brood: int, area: float, flips: float = 0) -> Tensor:
        """(searches, brood, 11) strokes of about `area`, a share of the image.

        A share `flips` of them inverts what is there in place of painting a texture.
        """
        generator, shape = self.generator, (len(self.total), brood)
        odds = ((self._reward + 3) / (self._weight + 3)) ** GREED + 0.01
        texture = odds.multinomial(shape[0] * brood, replacement=True, generator=generator).view(
            shape
        )
        slowest, fastest = self._bands[texture % len(self._bands)].unbind(2)
        speed, turn, phase, flip = uniform(generator, 4, *shape)
        frequency = slowest.lerp(fastest, speed)
        # Above half a cycle per pixel there is room only near the diagonals.
        angle = math.pi * turn.where(
            frequency < 0.55, 0.25 + (turn > 0.5) / 2 + (turn % 0.5 - 0.25) / 3
        )
        down, across = ((frequency * part).clamp(-0.5, 0.5) for part in (angle.sin(), angle.cos()))
        coloured = texture >= len(self._bands)
        inverted = integers(generator, self.channels, *shape).where(coloured, -1)
        side = math.sqrt(area * self.height * self.width)
        sides = (side * (normal(generator, 2, *shape) / 4).exp()).round().clamp(min=1)
        owner = torch.arange(shape[0], device=generator.device)[:, None].expand(shape)
        columns = [
            owner,
            *self.places.draw(brood).unbind(2),
            *sides,
            down,
            across,
            phase,
            inverted,
            texture,
        ]
        return torch.stack([*columns, flip < flips], 2)

    def windows(self, strokes: Tensor) -> Tensor:
        """(N, 1, H, W) bool, from (N, 11) strokes."""
        inside = []
        for centre, length, side in ((ROW, HEIGHT, self.height), (COLUMN, WIDTH, self.width)):
            size = strokes[:, length, None].clamp(max=side)
            start = (
                (strokes[:, centre, None] * side - size / 2)
                .round()
                .clamp(min=0)
                .minimum(side - size)
            )
            steps = torch.arange(side, device=strokes.device)
            inside.append((steps >= start) & (steps < start + size))
        return inside[0][:, None, :, None] & inside[1][:, None, None]

    def waves(self, strokes: Tensor) -> tuple[Tensor, Tensor]:
        """The (N, 1, H, W) waves in [-1, 1], and the int8 (N, C, 1, 1) sign of each channel."""
        down, across, phase, inverted = strokes[:, DOWN : INVERTED + 1].T[:, :, None]
        rows, columns, channels = (
            torch.arange(size, device=strokes.device)
            for size in (self.height, self.width, self.channels)
        )
        angles = (math.tau * (down * rows + phase))[:, :, None] + (math.tau * across * columns)[
            :, None
        ]
        return angles.cos_()[:, None], (1 - 2 * (channels == inverted).to(torch.int8))[
            :, :, None, None
        ]

    def painted(self, signs: Tensor, strokes: Tensor) -> Tensor:
        """int8 (N, C, H, W) signs, each after its stroke."""
        window, (wave, colour) = self.windows(strokes), self.waves(strokes)
        texture = (2 * (wave > 0).to(torch.int8) - 1) * colour
        # Of the texture and its negative, take the one that changes more.
        agrees = (texture * signs * window).flatten(1).sum(1, dtype=torch.int32) > 0
        flips = (strokes[:, FLIPS] > 0).view(-1, 1, 1, 1)
        texture = texture * (1 - 2 * agrees.to(torch.int8)).view(-1, 1, 1, 1)
        # A coloured flip inverts its one channel, and a grey flip all of them.
        flipped = signs * colour.where((strokes[:, INVERTED] >= 0).view(-1, 1, 1, 1), -1)
        return signs + window * (texture * ~flips + flipped * flips - signs)

    def learn(self, strokes: Tensor, rewards: Tensor, known: Tensor) -> None:
        """Take in the `known` (searches, brood) rewards, which are zero or more, on any scale."""
        rewards = rewards.where(known, 0)
        self.total, self.answers = self.total + rewards.sum(1), self.answers + known.sum(1)
        usual = (self.total / self.answers.clamp(min=1))[:, None]
        known = known & (usual > 0)
        rewards = (rewards / usual).clamp(max=8).where(known, 0)
        self.places.learn(strokes[:, :, ROW : COLUMN + 1], rewards, known)
        painted = known & (strokes[:, :, FLIPS] == 0)
        chosen = F.one_hot(strokes[:, :, TEXTURE].long(), len(self._weight)) * painted[:, :, None]
        fade = max(0.97, 1 - known.numel() / MEMORY)
        self._reward = fade * self._reward + (chosen * rewards[:, :, None]).sum((0, 1))
        self._weight = fade * self._weight + chosen.sum((0, 1))
