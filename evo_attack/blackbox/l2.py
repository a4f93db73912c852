"""The L2 searches: an evolution strategy that follows estimated slopes, and stock CMA-ES."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from deap import cma
from torch import Tensor

from evo_attack.blackbox.linf import shifted
from evo_attack.blackbox.strategies import StockStrategies
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import offspring_count
from evo_attack.evolve.search import AttackSearch
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.strokes import HEIGHT, OWNER, Strokes

AREA = 0.3
PROBE_SHARE, LEAST_PROBE_LEVELS = 0.2, 1.2
"""A probe's length as a share of eps, and the least RMS that outweighs rounding."""
FADE = 0.985
"""Per query: slopes go stale as the search moves on."""
CMA_SIDE = 8


def onto_sphere(images: Tensor, directions: Tensor, eps: float) -> Tensor:
    """Each uint8 image moved along its direction, as far as eps allows on the 8-bit grid."""
    pixels, radius = images.flatten(1).float(), 255 * eps * (1 - 1e-6)
    change = F.normalize(directions.flatten(1)).mul_(radius)
    darkest, brightest, tried = -pixels, 255 - pixels, torch.empty_like(pixels)

    def on_the_grid(scale: Tensor) -> Tensor:
        return torch.mul(change, scale, out=tried).round_().clamp_(darkest, brightest)

    scale = torch.ones_like(pixels[:, :1])
    fitting, too_long = scale / 8, scale * 8
    for _ in range(6):
        length = on_the_grid(scale).norm(dim=1, keepdim=True)
        fits = length <= radius
        fitting, too_long = scale.where(fits, fitting), too_long.where(fits, scale)
        # Length is proportional to scale, unless most values are below one level: then bisect.
        scale = scale * (0.998 * radius) / length
        scale = scale.where((scale > fitting) & (scale < too_long), (fitting * too_long).sqrt())
    # Rounding at most doubles a value, so the first `fitting`, never tried, fits too.
    return on_the_grid(fitting).add_(pixels).to(torch.uint8).view_as(images)


class GradientEstimation(AttackSearch):
    """A generation is the parent, then probes around it: the parent plus one stroke's wave each.

    The probes may pass eps. Their slopes add up to a direction, and the next parent lies along it.
    """

    per_search: tuple[str, ...] = ("originals", "parent", "direction", "strokes")

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        self.eps, self.queries = evaluator.threat.bound, 0
        self.originals = self.parent = evaluator.originals
        self.direction = torch.zeros_like(self.parent, dtype=torch.float32)
        self.strokes = Strokes(
            self.searches, self.shape, self.generator, mask=(mask := evaluator.mask)
        )
        values = AREA * self.parent[0].numel() * (1 if mask is None else float(mask.float().mean()))
        self.probe_length = max(
            PROBE_SHARE * 255 * self.eps, LEAST_PROBE_LEVELS * math.sqrt(values)
        )

    def operators(self) -> Operators:
        return {"mutate": partial(self.strokes.draw, area=AREA)}

    def adapters(self) -> Operators:
        return {"mutate": partial(self.strokes.draw_by_deap, area=AREA)}

    @property
    def generation_size(self) -> int:
        return 5 + offspring_count(self.queries // 2, most=27)

    def generate(self) -> Tensor:
        strokes = self.toolbox.mutate(self.generation_size)
        strokes[:, 0, HEIGHT] = 0
        return strokes

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return shifted(self.parent.index_select(0, genes[:, OWNER].long()), self._probes(genes))

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        slopes = fitness[:, 1:] - fitness[:, :1]
        known = slopes.isfinite()
        slopes = slopes.where(known, 0)
        self.strokes.learn(genes[:, 1:], slopes.square(), known)
        self.direction *= FADE ** (genes.shape[1] / (1 + self.queries / 100))
        # A few children at a time, so that the probes of a whole unit are never held at once.
        for some, weights in zip(genes[:, 1:].split(8, 1), slopes.split(8, 1), strict=True):
            probes = self._probes(some.flatten(0, 1)).view(*weights.shape, -1).float()
            self.direction.view(len(genes), 1, -1).baddbmm_(weights[:, None], probes)
        self.parent = onto_sphere(self.originals, self.direction, self.eps)
        self.queries += genes.shape[1]

    def _probes(self, strokes: Tensor) -> Tensor:
        """int16 (N, C, H, W) levels."""
        wave = self.strokes.waves(strokes)
        length = wave.norm(dim=(2, 3), keepdim=True)
        wave *= self.probe_length / math.sqrt(self.channels) / length.clamp_(min=1e-3)
        return wave.round_().short() * self.strokes.colours(strokes).short()


class CoarseCma(StockStrategies):
    """DEAP's CMA-ES over a change of 8x8 values per channel, enlarged and scaled to eps."""

    def __init__(self, evaluator: AttackEvaluator) -> None:
        channels, height, width = evaluator.oracle.shape
        self.eps = evaluator.threat.bound
        self.coarse = channels, min(height, CMA_SIDE), min(width, CMA_SIDE)
        super().__init__(evaluator, genes=math.prod(self.coarse))

    def operators(self) -> Operators:
        return {"strategy": lambda genes: cma.Strategy(np.zeros(genes), sigma=1.0)}

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        directions = F.interpolate(genes.view(-1, *self.coarse), images.shape[2:], mode="bilinear")
        return onto_sphere(images, self.evaluator.masked(directions), self.eps)
