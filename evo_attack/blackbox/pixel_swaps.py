"""The guided few-pixel search: an evolution strategy whose mutations learn from every answer."""

import math

import torch
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.deap_adapters import StockOperator
from evo_attack.evolve.operators import answered, normal, offspring_count, pick
from evo_attack.evolve.search import AttackSearch
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.gain_map import GainMap
from evo_attack.proposals.gradient_prior import TRANSFERS, pixel_prior
from evo_attack.proposals.painting import corner_colours, paint, spread_colours

FIRST_DRAWS = 2
FADE = 0.99
"""Per query, for gains: they were measured beside pixels that have since been replaced."""
REPEAT_PENALTY = 6.0
SWAPPED_SHARE = 0.1
PATIENCE = 80
"""Queries without progress before a restart, per pixel and per 32 pixels of the image's side."""
CLUSTER_BONUS = 2.5
RESTART_PENALTY = 3.0


class _Guided(AttackSearch):
    """A genome is k genes of a `GainMap`."""

    per_search: tuple[str, ...] = ("map", "clean", "largest_change")
    falls_back_on_labels = True

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        self.pixels, self.positions = int(evaluator.threat.bound), self.height * self.width
        self.queries = 0
        self.corners = corner_colours(self.channels, self.generator.device)
        self.map = GainMap(evaluator.originals, self.generator, mask := evaluator.mask)
        # The positions that every search has to choose from.
        self.allowed = self.positions if mask is None else int(mask.flatten(1).sum(1).min())
        self.clean = evaluator.clean_fitness()
        self.largest_change = torch.zeros_like(self.clean)
        self.prior = pixel_prior(evaluator)
        self.per_search += ("prior",) if self.prior else ()

    def operators(self) -> Operators:
        return {"draw": self.draw}

    def is_own(self, operator: str) -> bool:
        """Whether the toolbox still has this search's own."""
        return getattr(getattr(self.toolbox, operator), "func", None) == getattr(self, operator)

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return paint(images, genes % self.positions, self.corners[genes // self.positions])

    @property
    def hopeless(self) -> Tensor:
        """Where nothing tried comes anywhere near, so that only a freak pixel can win."""
        judged = self.queries >= 24 and self.evaluator.oracle.access == "scores"
        return (self.pixels * self.largest_change <= 0.05 * self.clean.abs()) & judged

    def draw(self, count: int, bias: Tensor | float = 0) -> tuple[Tensor, Tensor]:
        gene_bias = self.prior.gene_bias() if self.prior else None
        return self.map.draw(count, self.queries, self.hopeless, bias, gene_bias)

    def _change(self, fitness: Tensor, reference: Tensor) -> Tensor:
        """Counts a generation, and returns how it differs from `reference`: 0 where unknown."""
        change = (fitness - reference[:, None]).nan_to_num(0, 0, 0)
        self.largest_change = self.largest_change.maximum(change.abs().amax(1))
        self.queries += fitness.shape[1]
        if self.prior:
            self.prior.learn(change.clamp(min=0), answered(fitness))
        return change


class OnePixel(_Guided):
    """Tries the likeliest corner colours first and none twice, and then all other colours.

    Genes past those of the map stand for the colours of `spread_colours`, in their order.

    Attributes:
        tried: (searches, positions) how many of those each position has had.
    """

    per_search = (*_Guided.per_search, "tried")
    is_exhaustive = True

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        self.corner_genes, self.past_corners = len(self.corners) * self.positions, False
        self.tried = self.clean.new_zeros(self.searches, self.positions, dtype=torch.int32)
        if (mask := evaluator.mask) is not None:
            self.tried.masked_fill_(~mask.flatten(1), 256**self.channels)

    def generate(self) -> Tensor:
        offspring = min(offspring_count(self.queries), self.allowed)
        if self.prior:
            self.prior.draw(self.prior.originals)
        genes, self.untried = self.toolbox.draw(offspring)
        # Before this many queries, every search still has corners left.
        self.past_corners = self.queries + offspring > (len(self.corners) - 1) * self.allowed
        if self.past_corners:
            others, available = self._other_colours(offspring)
            done = ~self.untried.any(1, keepdim=True)
            self.tried.scatter_add_(1, others % self.positions, (available & done).int())
            genes, self.untried = others.where(done, genes), available.where(done, self.untried)
        return genes[:, :, None]

    def _other_colours(self, offspring: int) -> tuple[Tensor, Tensor]:
        """Every position gets its turn, and those where corners gained most get more."""
        ranks = (self.map.gain / self.map.weight).amax(1).argsort(1, descending=True).argsort(1)
        turns = (self.tried + 1) * (ranks + 1.0).sqrt()
        turns.masked_fill_(self.tried == 256**self.channels, torch.inf)
        turns, positions = turns.topk(offspring, largest=False)
        colours = len(self.corners) + self.tried.gather(1, positions).long()
        return colours * self.positions + positions, turns < torch.inf

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        if not self.past_corners:
            return super().render(images, genes)
        number, corners = genes // self.positions, len(self.corners)
        others = spread_colours(number - corners, self.channels)
        colours = others.where((number >= corners)[..., None], self.corners[number % corners])
        return paint(images, genes % self.positions, colours)

    def evaluate(self, genes: Tensor) -> Tensor:
        # So early, enough positions have corners left, and the device need not be asked which.
        early = self.queries / len(self.corners) + genes.shape[1] <= self.allowed
        all_untried = early and not self.past_corners and self.is_own("draw")
        wanted = None if all_untried else self.untried
        return self.evaluator.evaluate(genes, self.toolbox.render, wanted)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        genes, known = genes[:, :, 0], answered(fitness)
        if self.past_corners:
            genes, known = genes % self.corner_genes, known & (genes < self.corner_genes)
        self.map.learn(genes, self._change(fitness, self.clean), known)
        self.map.forbid(genes)


class FewPixels(_Guided):
    """A (1 + λ) strategy whose children swap the parent's weakest pixels for likely genes.

    Attributes:
        values: (searches, k) what each of the parent's pixels seems to be worth, from `trials`.
        stalled: The queries since the fitness last rose clearly above `milestone`.
        abandoned: (searches, positions) how often a restart has left a solution near there.
    """

    per_search = (
        *_Guided.per_search,
        *("parent", "fitness", "values", "trials", "milestone", "stalled", "abandoned"),
    )

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        self.fitness = self.milestone = torch.full_like(self.clean, -torch.inf)
        self.values, self.trials = self.clean.new_zeros(2, self.searches, self.pixels)
        self.parent = self.values.long()
        self.stalled = torch.zeros_like(self.clean)
        self.abandoned = self.clean.new_zeros(self.searches, self.positions)
        self.first_draws = TRANSFERS + 1 if self.prior else FIRST_DRAWS
        self.patience = PATIENCE * self.pixels * max(1, math.sqrt(self.positions) / 32)
        # What the host knows without asking: how many pixels a child swaps, unless that is 0, and
        # the longest that any search can have stalled.
        self._swaps, self._most_stalled = 0, 0.0

    def operators(self) -> Operators:
        return super().operators() | {"mutate": self.mutate}

    def adapters(self) -> Operators:
        return {"mutate": self._mutate_by_deap}

    def _mutate_by_deap(
        self, stock: StockOperator, parents: Tensor, brood: int, swaps: int
    ) -> Tensor:
        """It sees (row, column, colour) for each pixel. Colours go on to the nearest corner."""
        position = (parents % self.positions)[..., None]
        colours = self.corners[parents // self.positions]
        pixels = torch.cat([position // self.width, position % self.width, colours], 2).flatten(1)
        children = stock.mutate(pixels[:, None].expand(-1, brood, -1)).unflatten(
            2, (self.pixels, -1)
        )
        row, column = (
            children[..., 0].clamp(0, self.height - 1),
            children[..., 1].clamp(0, self.width - 1),
        )
        bits = (children[..., 2:] > 127).long() << torch.arange(
            self.channels, device=children.device
        )
        return bits.sum(3) * self.positions + row * self.width + column

    def generate(self) -> Tensor:
        if self.prior:
            parents = self.render(self.evaluator.originals, self.parent)
            self.prior.draw(parents, wanted=not TRANSFERS <= self.queries < self.first_draws)
        if self.queries < self.first_draws:
            return self.toolbox.draw(self.pixels)[0][:, None]
        swaps = max(1, round(SWAPPED_SHARE * self.pixels / math.sqrt(1 + self.queries / 100)))
        self._swaps = swaps * (self.is_own("mutate") and self.is_own("generate"))
        room = max(1, min(self.allowed, 1024) // swaps)
        return self.toolbox.mutate(self.parent, min(offspring_count(self.queries), room), swaps)

    def mutate(self, parents: Tensor, brood: int, swaps: int) -> Tensor:
        # Neighbouring pixels can do together what neither does alone: worth a try once stalled.
        clustering = CLUSTER_BONUS * (self.stalled > self.patience / 4)[:, None]
        bias = clustering * self.map.nearness(parents) - RESTART_PENALTY * self.abandoned
        fresh = self.toolbox.draw(brood * swaps, bias)[0].view(-1, brood, swaps)
        # Thompson sampling picks the pixels to give up, unless the new gene recolours one.
        doubt = self.map.typical_gain[:, None] / (1 + self.trials).sqrt()
        noise = normal(self.generator, self.searches, brood, self.pixels)
        worth = self.values[:, None] + doubt[:, None] * noise
        recoloured = fresh[:, :, :1] % self.positions == (parents % self.positions)[:, None]
        slots = worth.masked_fill_(recoloured, -torch.inf).topk(swaps, largest=False).indices
        return parents[:, None].expand(-1, brood, -1).scatter(2, slots, fresh)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        starting = self.queries < self.first_draws
        change = self._change(fitness, self.clean if starting else self.fitness)
        swapped = ((genes != self.parent[:, None]) | starting) & answered(fitness)[:, :, None]
        swaps = swapped.sum(2).clamp(min=1)
        # A new gene gained the change, plus the worth of the pixel that it replaced.
        given_up = 0 if starting else (swapped * self.values[:, None]).sum(2)
        gains = (change + given_up) / swaps
        self._teach_map(genes.clamp(min=0), gains, swapped)
        if not starting:
            self._revalue(swapped, -change / swaps)
        self._select(genes, fitness, gains)
        self._restart_if_stuck(genes.shape[1])

    def _teach_map(self, genes: Tensor, gains: Tensor, swapped: Tensor) -> None:
        most = self._swaps or int(swapped.sum(2).amax().clamp(min=1))
        known, slots = swapped.byte().sort(dim=2, descending=True, stable=True)
        fresh = genes.gather(2, slots[:, :, :most]).flatten(1)
        gains = gains.repeat_interleave(most, dim=1)
        self.map.learn(fresh, gains, known[:, :, :most].flatten(1).bool(), FADE ** genes.shape[1])
        self.map.discourage(fresh, REPEAT_PENALTY)

    def _revalue(self, swapped: Tensor, losses: Tensor) -> None:
        """Move each pixel's value towards the loss seen when it was swapped out."""
        trials = swapped.sum(1)
        mean_loss = (swapped * losses[:, :, None]).sum(1) / trials.clamp(min=1)
        self.trials = self.trials + trials
        rate = (trials / (self.trials + 1).clamp(max=3)).clamp(max=1)
        self.values = self.values.lerp(mean_loss, rate)

    def _select(self, genes: Tensor, fitness: Tensor, gains: Tensor) -> None:
        best_fitness, best = fitness.max(1)
        child = pick(genes, best).where((best_fitness >= self.fitness)[:, None], self.parent)
        new = child != self.parent
        self.values = pick(gains, best)[:, None].where(new, self.values)
        self.trials = self.trials.masked_fill(new, 0)
        self.parent, self.fitness = child, self.fitness.maximum(best_fitness)

    def _restart_if_stuck(self, offspring: int) -> None:
        progressed = self.fitness > self.milestone + 0.05 * self.fitness.abs()
        self.milestone = self.fitness.where(progressed, self.milestone)
        self.stalled = (self.stalled + offspring).masked_fill(progressed, 0)
        self._most_stalled += offspring
        if self._most_stalled <= self.patience:
            return
        stuck = (self.stalled > self.patience) & ~self.hopeless
        longest = self.stalled.masked_fill(stuck, 0).amax()
        count, self._most_stalled = torch.stack([stuck.sum().float(), longest.float()]).tolist()
        if not count:
            return
        self.abandoned += self.map.nearness(self.parent) * stuck[:, None]
        self.map.forget_gains(stuck.byte().topk(int(count)).indices)
        self.map.visits.masked_fill_(stuck[:, None], 0)
        fresh = self.toolbox.draw(self.pixels, -RESTART_PENALTY * self.abandoned)[0]
        self.parent = fresh.where(stuck[:, None], self.parent)
        self.fitness = self.fitness.masked_fill(stuck, -torch.inf)
        self.milestone = self.milestone.masked_fill(stuck, -torch.inf)
        self.stalled = self.stalled.masked_fill(stuck, 0)
        self.values = self.values.masked_fill(stuck[:, None], 0)
        self.trials = self.trials.masked_fill(stuck[:, None], 0)
