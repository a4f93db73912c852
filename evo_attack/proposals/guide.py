"""Surrogates as a source of mutations. Their gradients propose, and the victim's answers select."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import normal
from evo_attack.evolve.search import PerSearch
from evo_attack.oracle.surrogates import Surrogate
from evo_attack.proposals.choices import Choices
from evo_attack.proposals.grid import unit
from evo_attack.proposals.heads import Head
from evo_attack.proposals.views import Views

BLIND = -1
EXACT, DISTORTED, EXPLORING = range(3)
"""A gradient is of the goal on the image itself, which suits a close relative of the victim; of
the goal on distorted views; or of random weights on the outputs, on such views."""
MANNERS = (EXACT, DISTORTED, DISTORTED, EXPLORING)
STEPS = (0.07, 0.14, 0.28, 0.7)
STEPS_PER_PASS, EXACT_STEPS = 12, 8
"""Of a transfer: for each pass that a query is worth, and in all if the gradients are exact."""
BLIND_CREDIT, CREDIT_GENERATIONS = 0.5, 60
"""In time a blind child is credited with this share of the usual gain beyond its own. Surrogates
would otherwise go on polishing an optimum that only a blind move can leave."""
Realise = Callable[[Tensor], Tensor]
"""Maps a direction for each search to the images, in levels, that follow it within the threat."""


class Transfer(NamedTuple):
    """How a change is found on the surrogates alone.

    Attributes:
        passed_over: It aims at the nearest wrong class but so many.
        inheriting: The weight of the parent's direction, beside that of all the new gradients.
    """

    exact: bool = False
    passed_over: int = 0
    inheriting: float = 0


FRESH, EVERY = Transfer(), slice(None)


class Guide(PerSearch):
    """Draws the source of each child, blind or one of the surrogates, by what each has gained.

    Attributes:
        guided: (searches, offspring) the latest children that a surrogate is to propose.
        step: (searches, offspring) how far each is to move, as a share of its parent's change.
    """

    per_search = ("sources", "manners")

    def __init__(self, evaluator: AttackEvaluator, manners: Sequence[int] = ()) -> None:
        self._evaluator, self._generator = evaluator, evaluator.generator
        self._surrogates, self._passes = evaluator.surrogates.members, evaluator.surrogates.passes
        self._lessons = 0
        self._heads = [Head(evaluator, own.places, self._clean(own)) for own in self._surrogates]
        searches, sources = len(evaluator.active), range(BLIND, len(self._surrogates))
        self.sources = Choices(searches, [sources], self._generator)
        self.manners = Choices(searches, [manners or MANNERS, STEPS], self._generator)

    def transfer(
        self,
        realise: Realise,
        how: Transfer = FRESH,
        searches: Tensor | slice = EVERY,
        parents: Tensor | None = None,
    ) -> Tensor:
        """A direction of length 1 for each of these searches, from the surrogates alone.

        It is the sum of their gradients, each taken where the sum so far leads. `parents` are
        the directions from which it may inherit.
        """
        rows, sources = self._evaluator.active[searches], len(self._surrogates)
        steps = max(sources, EXACT_STEPS if how.exact else STEPS_PER_PASS * self._passes)
        images = self._evaluator.images[rows]
        total = torch.zeros_like(images, dtype=torch.float32)
        if parents is not None and how.inheriting:
            # Gradients are nearly at right angles, so their sum grows as the root of their number.
            images = realise(total.add_(parents, alpha=how.inheriting * steps**0.5))
        manners = torch.full_like(rows, EXACT if how.exact else DISTORTED)
        weights = [head.weights(rows, how.passed_over) for head in self._heads]
        for step in range(steps):
            images = realise(total) if step else images
            source = step % sources
            total += self._gradients(source, images, rows, weights[source], manners, passes=1)
        return unit(total)

    def draw(self, offspring: int) -> Tensor:
        """Choose for the next children, and return `guided`."""
        self._source = self.sources.draw(offspring)[:, :, 0]
        self._manner, self.step = self.manners.draw(offspring).unbind(2)
        self.guided = self._source != BLIND
        return self.guided

    def directions(self, parents: Tensor, wanted: Tensor | bool = True) -> Tensor:
        """(searches, offspring, C, H, W) of length 1 for the guided children, and 0 for the rest.

        `parents` are in levels. Children that are not `wanted` are blind after all.
        """
        self._as_drawn, self.guided = self.guided == (self.guided & wanted), self.guided & wanted
        directions = self.step.new_zeros(*self.guided.shape, *parents.shape[1:])
        for source in range(len(self._surrogates)):
            search, child = (self.guided & (self._source == source)).nonzero().unbind(1)
            if len(search):
                rows, manners = self._evaluator.active[search], self._manner[search, child]
                weights = self._heads[source].weights(rows, passed_over=0)
                directions[search, child] = self._gradients(
                    source, parents[search], rows, weights, manners, self._passes
                )
        return directions

    @property
    def towards_goal(self) -> Tensor:
        """The guided children whose direction is meant to gain, where its opposite would not."""
        return self.guided & (self._manner != EXPLORING)

    def learn(self, gains: Tensor, known: Tensor, favouring_blind: bool = True) -> None:
        """(searches, offspring) gains of the latest children: 0 or more, on any scale."""
        known, self._lessons = known & self._as_drawn, self._lessons + 1
        self.manners.learn(gains * (known & self.guided), known & self.guided)
        if favouring_blind:
            credit = BLIND_CREDIT * min(self._lessons / CREDIT_GENERATIONS, 1)
            gains = gains + credit * (self.sources.usual_gain + 1e-20) * ~self.guided
        self.sources.learn(gains * known, known)

    def _gradients(
        self, source: int, images: Tensor, rows: Tensor, goal: Tensor, manners: Tensor, passes: int
    ) -> Tensor:
        """`goal` has the weights on that surrogate's outputs."""
        surrogate = self._surrogates[source]
        weights = normal(self._generator, *goal.shape).where((manners == EXPLORING)[:, None], goal)
        total, distorted = torch.zeros_like(images, dtype=torch.float32), manners != EXACT
        places = torch.arange(len(rows), device=rows.device)
        for turn in range(passes):
            # An exact gradient would be the same again.
            places = places[distorted] if turn == 1 else places
            for part in places.split(surrogate.chunk_size) if len(places) else ():
                views = self._views(surrogate, distorted[part])
                gradients = surrogate.gradient(views.of(images[part] / 255), weights[part])
                total[part] += unit(views.back(gradients))
        mask = self._evaluator.masks_of(rows)
        return unit(total if mask is None else total.mul_(mask))

    def _clean(self, surrogate: Surrogate) -> Tensor:
        parts = []
        for images in self._evaluator.images.split(surrogate.chunk_size):
            views = self._views(surrogate, images.new_zeros(len(images)))
            parts.append(surrogate.scores(views.of(images / 255)))
        return torch.cat(parts)

    def _views(self, surrogate: Surrogate, distorted: Tensor) -> Views:
        shape = self._evaluator.oracle.shape
        return Views(shape, surrogate.shape, distorted.float(), self._generator)
