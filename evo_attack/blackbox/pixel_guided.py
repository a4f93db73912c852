"""The guided few-pixel search: an evolution strategy whose mutations learn from every answer."""

import math

import torch
from torch import Generator, Tensor

from evo_attack.blackbox.gain_map import GainMap, off_centre
from evo_attack.blackbox.painting import corner_colours, paint
from evo_attack.evolve.operators import brood_size, normal, pick
from evo_attack.evolve.referee import Referee
from evo_attack.evolve.search import Search
from evo_attack.methods import Pixel

TEMPERATURE = 0.6
CENTRE_WEIGHT = 2.0
CENTRE_FADE = 100
REVISIT = 1.0
FADE = 0.99
REPEAT_PENALTY = 6.0
FIRST_DRAWS = 2
THOMPSON = 1.0
VALUE_RATE = 0.3
MERGE = True
PATIENCE = 10**9
HEAT = 0.0
SWAP = 0.15
BROOD = 1.0
NEG = 1.0
RESTART_PENALTY = 2.0
PRIOR_HALF_LIFE = 50
FIRST_CONTRAST = 9.0
LAST_CONTRAST = 3.0
REVISIT_K = 0.0
WIPE = True
RIVAL = False
LOCAL = 0.0
LOCAL_REACH = 2.0


class _Guided(Search):
    """A genome is k genes of a `GainMap`."""

    def __init__(self, method: Pixel, referee: Referee, generator: Generator) -> None:
        super().__init__(referee, generator)
        self.pixels, self.positions = method.pixels, self.height * self.width
        self.queries = 0
        self.corners = corner_colours(self.channels, generator.device)
        self.off_centre = off_centre(self.height, self.width, generator.device)
        self.map = GainMap(referee.originals[referee.active], generator)
        self.clean = referee.clean_fitness()
        self.visits = self.clean.new_zeros(self.searches, self.positions)
        self.largest_change = torch.zeros_like(self.clean)
        border = torch.ones(self.height, self.width, device=generator.device)
        border[1:-1, 1:-1] = 0
        self.sweep_order = (2 * border.flatten() - 1) * 50 * self.off_centre
        self.toolbox.register("draw", self.map.draw, temperature=TEMPERATURE)

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return paint(images, genes % self.positions, self.corners[genes // self.positions])

    def draw(
        self, count: int, bias: Tensor | float = 0.0, heat: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        novelty = 1 / (1 + self.queries / PRIOR_HALF_LIFE)
        bias = (
            bias
            - CENTRE_WEIGHT / (1 + self.queries / CENTRE_FADE) * self.off_centre
            - (REVISIT if self.pixels == 1 else REVISIT_K) * self.visits
        )
        contrast = torch.full_like(
            self.clean, LAST_CONTRAST + (FIRST_CONTRAST - LAST_CONTRAST) * novelty
        )
        if self.queries >= 24 and self.referee.oracle.access == "scores":
            hopeless = self.pixels * self.largest_change <= 0.05 * self.clean.abs()
            bias = (self.sweep_order - 300 * self.visits).where(hopeless[:, None], bias)
            contrast = contrast.masked_fill(hopeless, 20)
        return self.toolbox.draw(count, bias, contrast, temperature=TEMPERATURE + heat)

    def note(self, genes: Tensor, change: Tensor) -> None:
        self.visits.scatter_add_(
            1, genes % self.positions, torch.ones_like(genes, dtype=torch.float32)
        )
        self.largest_change = self.largest_change.maximum(change.abs().amax(1))


class OnePixel(_Guided):
    """Tries the likeliest genes first and none twice, so it ends as an exhaustive search."""

    per_search = ("map", "clean", "visits", "largest_change")

    def generate(self) -> Tensor:
        genes, self.untried = self.draw(min(brood_size(self.queries), self.positions))
        return genes[:, :, None]

    def evaluate(self, genes: Tensor) -> Tensor:
        return self.referee.evaluate(genes, self.toolbox.render, wanted=self.untried)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        genes, answered = genes[:, :, 0], fitness.isfinite()
        gains = (fitness - self.clean[:, None]).where(answered, 0)
        self.map.learn(genes, gains, answered.float())
        self.map.forbid(genes)
        self.note(genes, gains)
        self.queries += genes.shape[1]


class FewPixels(_Guided):
    """A (1 + λ) strategy whose children swap the parent's weakest pixels for likely genes."""

    per_search = (
        "map",
        "clean",
        "parent",
        "fitness",
        "values",
        "trials",
        "merged",
        "age",
        "mark",
        "taboo",
        "visits",
        "largest_change",
    )

    def __init__(self, method: Pixel, referee: Referee, generator: Generator) -> None:
        super().__init__(method, referee, generator)
        self.fitness = torch.full_like(self.clean, -torch.inf)
        self.values = self.clean.new_zeros(self.searches, self.pixels)
        self.trials = torch.zeros_like(self.values)
        self.parent = self.merged = self.values.long()
        self.age = torch.zeros_like(self.clean)
        self.mark = self.fitness.clone()
        self.taboo = self.clean.new_zeros(self.searches, self.positions)
        self.toolbox.register("mutate", self.mutate)

    def generate(self) -> Tensor:
        if self.queries < FIRST_DRAWS:
            return self.draw(self.pixels)[0][:, None]
        swaps = max(1, round(SWAP * self.pixels / math.sqrt(1 + self.queries / 100)))
        brood = min(
            brood_size(int(self.queries * BROOD)), max(1, min(self.positions, 1024) // swaps)
        )
        return self.toolbox.mutate(self.parent, brood, swaps)

    def mutate(self, parents: Tensor, brood: int, swaps: int) -> Tensor:
        bias = -self.taboo
        if LOCAL:
            pos = parents % self.positions
            ys = torch.arange(self.height)[None, None] - (pos // self.width)[:, :, None]
            xs = torch.arange(self.width)[None, None] - (pos % self.width)[:, :, None]
            near = torch.bmm(
                (-((ys / LOCAL_REACH) ** 2) / 2).clamp(min=-12).exp().mT,
                (-((xs / LOCAL_REACH) ** 2) / 2).clamp(min=-12).exp(),
            )
            bias = bias + LOCAL * near.flatten(1).clamp(max=1)
        fresh, _ = self.draw(brood * swaps, bias, HEAT * math.log1p(self.queries / 100))
        fresh = fresh.view(-1, brood, swaps)
        doubt = THOMPSON * self.map.typical_gain[:, None] / (1 + self.trials).sqrt()
        luck = normal(self.generator, self.searches, brood, self.pixels)
        sampled = self.values[:, None] + doubt[:, None] * luck
        same = (fresh[:, :, :1] % self.positions) == (parents % self.positions)[:, None]
        self.slots = sampled.masked_fill(same, -torch.inf).topk(swaps, largest=False).indices
        children = parents[:, None].expand(-1, brood, -1).scatter(2, self.slots, fresh)
        self.merging = (self.merged != parents).any(1)
        children[:, -1] = self.merged.where(self.merging[:, None], children[:, -1])
        return children

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        answered = fitness.isfinite()
        if self.queries < FIRST_DRAWS:
            share = ((fitness - self.clean[:, None]) / self.pixels).where(answered, 0)
            share = share.expand(-1, self.pixels)
            self.map.learn(genes[:, 0], share, answered.float().expand(-1, self.pixels))
            self.map.discourage(genes[:, 0], REPEAT_PENALTY)
            self.note(genes[:, 0], share)
            better = fitness >= self.fitness[:, None]
            self.parent = self.merged = genes[:, 0].where(better, self.parent)
            self.values = share.where(better, self.values)
            self.fitness = self.fitness.maximum(fitness[:, 0])
            self.queries += 1
            return
        brood, swaps = self.slots.shape[1:]
        change = (fitness - self.fitness[:, None]).nan_to_num(0, 0, 0)
        plain = answered.clone()
        plain[:, -1] &= ~self.merging
        fresh = genes.gather(2, self.slots)
        replaced = self.values[:, None].expand(-1, brood, -1).gather(2, self.slots)
        gains = (change[:, :, None] + replaced.sum(2, keepdim=True)) / swaps
        gains = gains.expand(-1, -1, swaps)
        weights = plain[:, :, None].expand(-1, -1, swaps).float()
        self.map.learn(
            fresh.flatten(1),
            gains.where(gains > 0, gains * NEG).flatten(1),
            weights.flatten(1),
            FADE**brood,
        )
        self.map.discourage(fresh.flatten(1), REPEAT_PENALTY)

        self.note(fresh.flatten(1), change)
        swapped = torch.zeros_like(genes, dtype=torch.float32).scatter_(2, self.slots, weights)
        trials = swapped.sum(1)
        losses = (swapped * -change[:, :, None] / swaps).sum(1)
        self.trials += trials
        rate = (trials / (self.trials + 1).clamp(max=1 / VALUE_RATE)).clamp(max=1)
        self.values += rate * (losses / trials.clamp(min=1) - self.values)

        best_fitness, best = fitness.max(1)
        accepted = (best_fitness >= self.fitness) & best_fitness.isfinite()
        child = pick(genes, best).where(accepted[:, None], self.parent)
        new = child != self.parent
        self.values = pick(gains[:, :, 0], best)[:, None].where(
            new & pick(plain, best)[:, None], self.values
        )
        self.trials = self.trials.masked_fill(new, 0)
        promise, donor = (swapped * change[:, :, None]).max(1)
        donated = genes.gather(1, donor[:, None])[:, 0]
        self.merged = donated.where((promise > 0) & ~new & MERGE, child)
        self.parent, self.fitness = child, best_fitness.where(accepted, self.fitness)
        self.queries += brood

        progressed = self.fitness > self.mark + 0.05 * self.fitness.abs()
        self.mark = self.fitness.where(progressed, self.mark)
        self.age = (self.age + brood).masked_fill(progressed, 0)
        stuck = self.age > PATIENCE
        if stuck.any():
            pos = self.parent % self.positions
            near = torch.bmm(
                self.map._near[0][pos // self.width].mT, self.map._near[1][pos % self.width]
            ).flatten(1)
            self.taboo += RESTART_PENALTY * near.clamp(max=1) * stuck[:, None]
            if WIPE:
                self.map.gain[stuck] = 0
                self.map.weight[stuck] = 0.2
            self.visits[stuck] = 0
            self.parent = self.merged = self.draw(self.pixels, -self.taboo, 0.4)[0].where(
                stuck[:, None], self.parent
            )
            self.fitness = self.fitness.masked_fill(stuck, -torch.inf)
            self.mark = self.mark.masked_fill(stuck, -torch.inf)
            self.values = self.values.masked_fill(stuck[:, None], 0)
            self.trials = self.trials.masked_fill(stuck[:, None], 0)
            self.age = self.age.masked_fill(stuck, 0)
