"""The L-infinity search with scores: every value sits at ±eps, and strokes redraw their signs."""

import math

import torch
from torch import Tensor

from evo_attack.data.image_format import Shape
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import offspring_count
from evo_attack.evolve.search import AttackSearch
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.strokes import HEIGHT, OWNER, Strokes

WHOLE_STROKES = 4
FIRST_AREA = 0.12
AREA_HALF_LIFE = 30
FLIP_SHARE = 0.3


def shifted(images: Tensor, change: Tensor) -> Tensor:
    return images.short().add_(change).clamp_(0, 255).to(torch.uint8)


class StrokeSearch(AttackSearch):
    """Hill-climbing on a canvas of signs.

    Small strokes add up almost linearly, so a large generation's good strokes are all kept. Its
    first child is then the parent itself, whose fitness nobody has seen yet.
    """

    per_search: tuple[str, ...] = ("signs", "fitness", "strokes")

    def __init__(
        self, evaluator: AttackEvaluator, canvas: Shape, centre_weight: float, mask: Tensor | None
    ) -> None:
        super().__init__(evaluator)
        self.signs = torch.zeros(
            self.searches, *canvas, dtype=torch.int8, device=self.generator.device
        )
        self.fitness = torch.full_like(evaluator.clean_fitness(), -torch.inf)
        self.strokes = Strokes(self.searches, canvas, self.generator, centre_weight, mask)
        self.queries = 0

    def operators(self) -> Operators:
        return {"mutate": self.strokes.draw}

    def adapters(self) -> Operators:
        return {"mutate": self.strokes.draw_by_deap}

    def area(self) -> float:
        return FIRST_AREA / (1 + self.queries / AREA_HALF_LIFE)

    def generate(self) -> Tensor:
        if self.queries < WHOLE_STROKES:
            return self.toolbox.mutate(1, area=math.inf)
        offspring = offspring_count(self.queries // 2, most=32)
        strokes = self.toolbox.mutate(
            offspring if offspring >= 8 else 1, area=self.area(), flips=FLIP_SHARE
        )
        if strokes.shape[1] > 1:
            strokes[:, 0, HEIGHT] = 0
        return strokes

    def canvases(self, strokes: Tensor) -> Tensor:
        return self.strokes.painted(self.signs.index_select(0, strokes[:, OWNER].long()), strokes)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        offspring = genes.shape[1]
        if offspring > 1:
            self.fitness = fitness[:, 0]
        change = (fitness - self.fitness[:, None]).where(fitness.isfinite(), -torch.inf)
        if self.queries:
            known = change.isfinite() & (genes[:, :, HEIGHT] > 0)
            # Gains dwindle as the strokes shrink; scaled, late ones teach as much as early ones.
            self.strokes.learn(
                genes, change.clamp(min=0) * (1 + self.queries / AREA_HALF_LIFE), known
            )
        gains, best = change.topk(math.ceil(offspring / 3))
        # Ties are kept, to drift across scores that are flat or rounded.
        kept = gains >= (0 if self.queries else -torch.inf)
        parents = self.signs.clone() if offspring > 1 else self.signs
        for rank in reversed(range(best.shape[1])):
            if len(searches := kept[:, rank].nonzero()[:, 0]):
                before = parents.index_select(0, searches)
                after = self.strokes.painted(before, genes[searches, best[searches, rank]])
                if offspring > 1:  # the other strokes stay where this one changes nothing
                    after = after.where(after != before, self.signs.index_select(0, searches))
                self.signs[searches] = after
        self.fitness = self.fitness.maximum(fitness.amax(1))
        self.queries += offspring


class SignedNoise(StrokeSearch):
    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator, evaluator.oracle.shape, 1.2, evaluator.mask)
        self.levels = int(evaluator.threat.bound)

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return shifted(images, self.canvases(genes).short().mul_(self.levels))
