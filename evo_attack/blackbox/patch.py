"""The patch search: it moves a square over the image, and paints strokes into it."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.deap_adapters import StockOperator
from evo_attack.evolve.operators import normal, offspring_count, pick, uniform
from evo_attack.evolve.search import AttackSearch
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.gradient_prior import TRANSFERS, GradientPrior, patch_prior
from evo_attack.proposals.places import Places, patch_weights
from evo_attack.proposals.strokes import CENTRE, HEIGHT, OWNER, SIZE, Strokes

WHOLE_STROKES = 4
FIRST_AREA, AREA_HALF_LIFE = 0.4, 40
GAIN_HALF_LIFE = 30
FLIP_SHARE = 0.3
SCOUTING = 30
"""Queries during which most generations move the patch. After them, ever fewer do."""
LEAST_MOVING = 0.1
EXPONENT = 3.0
CENTRE_WEIGHT = 3.0
NUDGE = 0.3
PATIENCE, LEAST_PATIENCE, LEAST_PROGRESS = 6, 96, 0.05
"""Within so many queries for each of its pixels, a patch must gain this share of the way left."""
CANVAS, PLACE = -3, slice(-2, None)
"""The columns that genes have beyond those of a stroke. The first is a row of `canvases`."""


def covered(images: Tensor, size: int, places: Tensor, sides: Tensor | None = None) -> Tensor:
    """(N, C, size * size) flat positions of squares, at (N, 2) places in [0, 1].

    With (N, 1) `sides`, it is squares of those sides that keep within the images.
    """
    count, channels, height, width = images.shape
    side, steps = size if sides is None else sides, torch.arange(size, device=images.device)
    places = places.clamp(0, 1 - 1e-6)
    rows, columns = (
        ((places[:, axis, None] * (length - side + 1)).long() + steps) % length
        for axis, length in enumerate((height, width))
    )
    positions = columns[:, None].add(rows[:, :, None], alpha=width).view(count, 1, -1)
    return positions.expand(-1, channels, -1)


def stamp(images: Tensor, signs: Tensor, places: Tensor, sides: Tensor | None = None) -> Tensor:
    """Write (N, C, side, side) signs as corner colours, at (N, 2) places in [0, 1], in place.

    With (N, 1) `sides`, only so many of their first rows and columns.
    """
    positions = covered(images, signs.shape[2], places, sides)
    colours = (signs > 0).flatten(2).to(torch.uint8) * 255
    if sides is not None:
        steps = torch.arange(signs.shape[2], device=images.device)
        inside = (steps[:, None].maximum(steps).flatten() < sides)[:, None]
        colours = colours.where(inside, images.flatten(2).gather(2, positions))
    images.flatten(2).scatter_(2, positions, colours)
    return images


class StrokesAndMoves(AttackSearch):
    """The operators of both patch searches."""

    strokes: Strokes

    @abstractmethod
    def move(self, places: Tensor, brood: int) -> Tensor:
        """(searches, brood, 2) new places in [0, 1], from (searches, 2)."""

    def operators(self) -> Operators:
        return {"mutate": self.strokes.draw, "move": self.move}

    def adapters(self) -> Operators:
        def move(stock: StockOperator, places: Tensor, brood: int) -> Tensor:
            return stock.mutate(places[:, None].expand(-1, brood, -1)).clamp(0, 1)

        return {"mutate": self.strokes.draw_by_deap, "move": move}


class MovingPatch(StrokesAndMoves):
    """Hill-climbing on a place and a canvas of signs.

    Small strokes add up almost linearly, so a large generation's good strokes are all kept. Its
    first child is then the parent itself, whose fitness nobody has seen yet.

    Attributes:
        canvases: The signs of the latest children, search by search.
    """

    per_search: tuple[str, ...] = (
        *("signs", "fitness", "strokes", "clean"),
        *("place", "places", "side", "milestone"),
    )
    falls_back_on_labels = True

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        self.size, self.clean = int(evaluator.threat.bound), evaluator.clean_fitness()
        canvas = (self.channels, self.size, self.size)
        self.signs = self.clean.new_zeros(self.searches, *canvas, dtype=torch.int8)
        self.fitness = self.milestone = torch.full_like(self.clean, -torch.inf)
        self.strokes = Strokes(self.searches, canvas, self.generator, centre_weight=0)
        weights = None if (mask := evaluator.mask) is None else patch_weights(mask, self.size)
        self.places = Places(
            self.searches, (self.height, self.width), self.generator, CENTRE_WEIGHT, weights
        )
        self.place = self.places.draw(1)[:, 0]
        self.moves_owed, self.moving = 0.0, False
        self.side, evaluator.projects = evaluator.bound.float(), False
        self.prior = patch_prior(evaluator)
        self.per_search += ("prior",) if self.prior else ()
        # Transfers come before the blind moves' schedule begins.
        self.queries = -TRANSFERS if self.prior else 0

    def move(self, places: Tensor, brood: int) -> Tensor:
        """Jumps to promising places, and with time more and more nudges."""
        jumps = self.places.draw(brood, EXPONENT)
        reach = self.size * NUDGE / math.sqrt(self.height * self.width)
        nudged = (places[:, None] + reach * normal(self.generator, *jumps.shape)).clamp(0, 1)
        share = 0.6 * self.queries / (self.queries + SCOUTING)
        return nudged.where(uniform(self.generator, self.searches, brood, 1) < share, jumps)

    def generate(self) -> Tensor:
        strokes = self._strokes()
        places = self.place[:, None].expand(-1, strokes.shape[1], -1)
        if self.queries >= 0:
            self.moves_owed += max(LEAST_MOVING, 0.8 / (1 + (self.queries / SCOUTING) ** 1.5))
        self.moving = self.moves_owed >= 1 and self.queries > 0
        if self.moving:
            places = self.toolbox.move(self.place, strokes.shape[1])
            self.moves_owed -= 1
            if strokes.shape[1] > 1:
                places[:, 0] = self.place
        if self.prior:
            places = self._consult(self.prior, places)
        if self.evaluator.shrink:
            places = self._follow_bound(strokes, places)
        rows, self.canvases = strokes[:, :, OWNER, None], self.signs
        if not self.moving:
            parents = self.signs[:, None].expand(-1, strokes.shape[1], -1, -1, -1).flatten(0, 1)
            self.canvases = self._painted(parents, strokes.flatten(0, 1))
            if strokes.shape[1] > 1:
                rows = torch.arange(len(parents), device=rows.device).view_as(rows)
        return torch.cat([strokes, rows, places], 2)

    def _consult(self, prior: GradientPrior, places: Tensor) -> Tensor:
        """In a guided generation, strokes paint the signs of the gradient under the patch.

        It returns the children's places, which a transfer chooses too.
        """
        sides, place = self.side[:, None] if self.evaluator.shrink else None, self.place
        parents = stamp(self.evaluator.originals, self.signs, place, sides)
        prior.draw(parents, wanted=not (self.moving or 0 <= self.queries < WHOLE_STROKES))
        if self.queries == 0:
            places = self.places.draw(1)
        elif self.queries < 0:
            room = torch.tensor(self.shape[1:], device=place.device) - self.size + 1
            place = (prior.best_square(self.size) + 0.5) / room
            places = place[:, None]
        slopes = prior.mean.flatten(2).gather(2, covered(parents, self.size, place, sides))
        self.advised = (slopes > 0).view(torch.int8).mul_(2).sub_(1).view_as(self.signs)
        return places

    def _painted(self, signs: Tensor, strokes: Tensor) -> Tensor:
        painted, owners = self.strokes.painted(signs, strokes), strokes[:, OWNER].long()
        if self.prior is None:
            return painted
        advised = self.advised[owners].where(self.strokes.windows(strokes) > 0, signs)
        return advised.where(self.prior.guided[owners, :, None, None], painted)

    def _follow_bound(self, strokes: Tensor, places: Tensor) -> Tensor:
        """Strokes keep to what is left of the canvas. A parent that was cropped is asked again."""
        side = self.evaluator.bound.float()
        cropped, share = (side < self.side).view(-1, 1, 1), (side / self.size).view(-1, 1, 1)
        self.side, self.fitness = side, self.fitness.masked_fill(side < self.side, -torch.inf)
        strokes[:, :, CENTRE] *= share
        strokes[:, :, SIZE].mul_(share).ceil_().masked_fill_(cropped, 0)
        return self.place[:, None].where(cropped, places)

    def _strokes(self) -> Tensor:
        if self.queries < WHOLE_STROKES:
            return self.toolbox.mutate(1, area=math.inf)
        offspring = offspring_count(self.queries // 2, most=32)
        area = FIRST_AREA / (1 + self.queries / AREA_HALF_LIFE)
        strokes = self.toolbox.mutate(
            offspring if offspring >= 8 else 1, area=area, flips=FLIP_SHARE
        )
        if strokes.shape[1] > 1:
            strokes[:, 0, HEIGHT] = 0
        return strokes

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        signs = self.canvases.index_select(0, genes[:, CANVAS].long())
        sides = self.side[genes[:, OWNER].long(), None] if self.evaluator.shrink else None
        return stamp(images, signs, genes[:, PLACE], sides)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        (self._keep_best_place if self.moving else self._keep_good_strokes)(genes, fitness)
        self.queries += genes.shape[1]
        patience = max(LEAST_PATIENCE, PATIENCE * self.size**2)
        if self.queries >= patience and self.queries % patience < genes.shape[1]:
            self._jump_where_stalled()

    def _jump_where_stalled(self) -> None:
        """Paint that has been fitted to one place loses in any other, so no move would be kept."""
        stalled = self.fitness - self.milestone < LEAST_PROGRESS * self.fitness.abs()
        self.place = self.places.draw(1, EXPONENT)[:, 0].where(stalled[:, None], self.place)
        self.fitness = self.milestone = self.fitness.masked_fill(stalled, -torch.inf)

    def _keep_good_strokes(self, genes: Tensor, fitness: Tensor) -> None:
        offspring = genes.shape[1]
        if offspring > 1:
            self.fitness = fitness[:, 0]
        change = (fitness - self.fitness[:, None]).nan_to_num_(-torch.inf, torch.inf, -torch.inf)
        if self.queries:
            known = (change.abs() < torch.inf) & (genes[:, :, HEIGHT] > 0)
            if self.prior:
                self.prior.learn(change.nan_to_num(0, 0, 0).clamp_(min=0), known)
                known = known & ~self.prior.guided
            # Gains dwindle as the strokes shrink; scaled, late ones teach as much as early ones.
            self.strokes.learn(
                genes, change.clamp(min=0) * (1 + self.queries / GAIN_HALF_LIFE), known
            )
        gains, best = change.topk(math.ceil(offspring / 3))
        # Ties are kept, to drift across scores that are flat or rounded.
        kept = gains >= 0
        if self.queries == 0:
            # The first blind paint replaces a transfer that had less effect, in either direction.
            kept = (fitness - self.clean[:, None]).abs() >= (self.fitness - self.clean)[:, None]
            self.fitness = self.fitness.masked_fill(kept[:, 0], -torch.inf)
        self.place = genes[:, 0, PLACE].where(kept[:, :1], self.place)
        parents, children = self.signs, pick(self.canvases.unflatten(0, genes.shape[:2]), best)
        for rank in reversed(range(best.shape[1])):
            after = children[:, rank]
            # The other strokes stay where this one changes nothing.
            self.signs = after.where(
                (after != parents) & kept[:, rank, None, None, None], self.signs
            )
        self.fitness = self.fitness.maximum(fitness.amax(1))

    def _keep_best_place(self, genes: Tensor, fitness: Tensor) -> None:
        best_fitness, best = fitness.max(1)
        better = (best_fitness >= self.fitness) | (genes.shape[1] > 1)
        self.place = pick(genes, best)[:, PLACE].where(better[:, None], self.place)
        self.fitness = best_fitness.where(better, self.fitness)
        # A place is worth its effect on the model, beside the best place's.
        effects = (fitness - self.clean[:, None]).abs() / (self.fitness - self.clean).abs()[:, None]
        known = effects.isfinite()
        rewards = (2 * effects).clamp_(max=3).masked_fill_(~known, 0)
        self.places.learn(genes[:, :, PLACE], torch.stack([rewards, known], 2))
