"""The guided L2 search. It spreads its change along the slopes, or gathers it if that pays.

A network trained against small noise ignores a thin change, and gives way to a few large ones.
"""

from functools import partial

import torch
from torch import Tensor

from evo_attack.blackbox.guided_noise import GuidedNoise
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.grid import blocked, onto_sphere, unit
from evo_attack.proposals.strokes import FLIPS, OWNER, SIZE

SIDE_HALF_LIFE = 300
ERASING_SHARE = 0.05
MOST_BLOCKED = 0.3
"""The share of a bump that may push against black or white before it is turned over."""
ROUNDS = 4


class BumpsAndSlopes(GuidedNoise):
    """A child adds a bump and a step along the slopes, and is scaled back to eps.

    A bump is a stroke's wave. A stroke that flips takes the change out of its window instead.

    Attributes:
        blocked: Where the parent is black or white.
        uphill: (searches, 2, C, H, W) the slopes that it is free to follow, and their cubes, which
            leave only the steepest. Each has length 1.
    """

    settings = (
        (0.1, 0.2, 0.45, 0.9),  # the bump's side, as a share of the image's at first
        (0.25, 0.5, 0.9, 1.6),  # its length, as a multiple of eps
        (0, 0.1, 0.3, 0.8),  # the step's length
        (0, 0, 1, 1),  # whether it follows the cubes
    )
    # Large bumps move even rounded scores, while the slopes that it also needs stay hidden.
    informative_share = 0.9

    def operators(self) -> Operators:
        return {"mutate": partial(self.strokes.draw, area=1, flips=ERASING_SHARE)}

    def adapters(self) -> Operators:
        return {"mutate": partial(self.strokes.draw_by_deap, area=1, flips=ERASING_SHARE)}

    def genes(self, settings: Tensor) -> Tensor:
        self.blocked, slopes = blocked(self.parent).float(), self.slopes.mean
        uphill = unit((slopes * self.blocked).le_(0).mul_(slopes))
        self.uphill = torch.stack([uphill, unit(uphill**3)], 1)
        strokes = self.toolbox.mutate(settings.shape[1])
        sides = settings[:, :, :1] * (1 + self.age.view(-1, 1, 1) / SIDE_HALF_LIFE).rsqrt_()
        strokes[:, :, SIZE].mul_(sides).round_().clamp_(min=1)
        if self.least_age == 0:
            strokes[:, :, FLIPS].mul_(self.age[:, None] > 0)
        return torch.cat([strokes, settings], 2)

    @staticmethod
    def followed(images: Tensor, directions: Tensor, bounds: Tensor) -> Tensor:
        return onto_sphere(images, directions, bounds[:, None], ROUNDS)

    def direction_after(self, direction: Tensor, before: Tensor) -> Tensor:
        return self.parent.float() - self.originals

    def render_blind(self, images: Tensor, genes: Tensor) -> Tensor:
        owners, windows = genes[:, OWNER].long(), self.strokes.windows(genes)
        erasing, _, length, step = genes[:, FLIPS:-1, None, None, None].unbind(1)
        eps = self.bound[owners, None]
        radius = 255 * eps[:, :, None, None]
        pixels, aim = images.float(), self.parent.index_select(0, owners).float()
        aim.lerp_(pixels, windows * erasing)
        aim.addcmul_(*self._bump(genes, owners, windows, radius * length * (1 - erasing)))
        aim.addcmul_(self.uphill[owners, genes[:, -1].long()], radius * step)
        return onto_sphere(images, aim.clamp_(0, 255).sub_(pixels), eps, ROUNDS)

    def _bump(
        self, genes: Tensor, owners: Tensor, windows: Tensor, length: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As two factors: (N, 1, H, W) waves, and (N, C, 1, 1) heights."""
        wave, colours = unit(self.strokes.waves(genes, windows)), self.strokes.colours(genes)
        energy = wave.abs().mul_(wave).flatten(2)
        pushing = (energy @ self.blocked.index_select(0, owners).flatten(2).mT).view_as(colours)
        turned = (pushing * colours).mean(1, keepdim=True) > MOST_BLOCKED
        return wave, colours * length.where(~turned, -length) / self.channels**0.5
