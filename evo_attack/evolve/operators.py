"""Variation and selection on whole tensors, shaped (searches, offspring, genes).

Each operator is a plain function that takes its random generator and leaves its inputs alone.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor


def uniform(generator: Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)


def normal(generator: Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)


def integers(generator: Generator, below: int, *shape: int) -> Tensor:
    return torch.randint(below, shape, generator=generator, device=generator.device)


def gumbel(generator: Generator, *shape: int) -> Tensor:
    """Added to log-weights, it makes their top k a weighted draw without replacement."""
    return -(-uniform(generator, *shape).clamp_(min=1e-20).log()).log()


def weighted_draw(odds: Tensor, chances: Tensor) -> Tensor:
    """Indices into the last axis of positive `odds`, one for each uniform number in `chances`.

    `multinomial` would draw a random number for every index.
    """
    totals = odds.cumsum(-1)
    return torch.searchsorted(totals, chances * totals[..., -1:])


def chosen_places(generator: Generator, count: int, rate: float) -> Tensor:
    """Each place below `count` with probability `rate`, at the cost of the chosen ones alone.

    They are followed by `count` itself any number of times, so that no device need say how many.
    """
    if rate >= 1:
        return torch.arange(count, device=generator.device)
    enough = int(count * rate + 8 * math.sqrt(count * rate)) + 8
    gaps = uniform(generator, enough).log_().div_(math.log1p(-rate)).clamp_(max=count)
    return gaps.long().add_(1).cumsum_(0).sub_(1).clamp_(max=count)


def gaussian_kernel(side: int, reach: float, device: torch.device) -> Tensor:
    """(side, side) weights, 1 on the diagonal, that spread a lesson over `reach` steps."""
    steps = torch.arange(side, device=device)
    exponents = ((steps[:, None] - steps) / reach) ** 2 / 2
    # Far tails would become denormal numbers, on which CPUs are very slow.
    return (-exponents).exp().where(exponents < 12, 0)


def answered(fitness: Tensor) -> Tensor:
    """Which children got an answer. `isfinite` takes four operations to say the same."""
    return fitness > -torch.inf


def pick(offspring: Tensor, chosen: Tensor) -> Tensor:
    """For each search, its offspring at `chosen`: (searches,) or (searches, count)."""
    searches, count = offspring.shape[:2]
    firsts = torch.arange(0, searches * count, count, device=offspring.device)
    places = firsts.view(-1, *[1] * (chosen.ndim - 1)) + chosen
    return offspring.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, chosen.shape)


def pick_or_keep(offspring: Tensor, chosen: Tensor, wins: Tensor, parents: Tensor) -> Tensor:
    """For uint8 images, on which arithmetic is many times quicker than `where`."""
    change = pick(offspring, chosen).sub_(parents)
    return parents.addcmul(change, wins.view(torch.uint8).view(-1, 1, 1, 1))


def offspring_count(queries: int, most: int = 128) -> int:
    """It grows with the queries spent: easy images stay cheap, and hard ones fill the device."""
    return min(max(1, queries // 16), most)


def distinct_others(generator: Generator, searches: int, size: int, count: int) -> list[Tensor]:
    """For each of `size` members, `count` different other members, each (searches, size)."""
    taken = [torch.arange(size, device=generator.device).expand(searches, size)]
    for _ in range(count):
        drawn = integers(generator, size - len(taken), searches, size)
        for excluded in torch.stack(taken).sort(0).values:
            drawn += drawn >= excluded
        taken.append(drawn)
    return taken[1:]


def mutate_differential(population: Tensor, generator: Generator, scale: float = 0.5) -> Tensor:
    """DE/rand/1: one random member, plus `scale` times the difference of two others."""
    others = distinct_others(generator, len(population), population.shape[1], count=3)
    base, ahead, behind = (pick(population, chosen) for chosen in others)
    return base + scale * (ahead - behind)


def select_pairwise(
    parents: Tensor, parent_fitness: Tensor, children: Tensor, child_fitness: Tensor
) -> tuple[Tensor, Tensor]:
    """Each child replaces the parent at its own index, unless it is worse."""
    wins = child_fitness >= parent_fitness
    each_gene = wins.view(*wins.shape, *[1] * (parents.ndim - wins.ndim))
    return children.where(each_gene, parents), child_fitness.where(wins, parent_fitness)


def polynomial_steps(generator: Generator, index: float, *shape: int) -> Tensor:
    """Within ±255. Larger `index`, smaller steps."""
    draws = uniform(generator, *shape).sub_(0.5)
    kept = draws.abs().mul_(2).log_().div_(index + 1).clamp_(min=-20).exp_()
    return kept.mul_(-255).add_(255).copysign_(draws)


def mutate_polynomial(levels: Tensor, generator: Generator, rate: float, index: float) -> Tensor:
    """Move each uint8 gene with probability `rate`."""
    children = F.pad(levels.flatten(), (0, 1))
    places = chosen_places(generator, levels.numel(), rate)
    steps = polynomial_steps(generator, index, len(places))
    moved = steps.add_(children.gather(0, places))
    children.scatter_(0, places, moved.round_().clamp_(0, 255).to(torch.uint8))
    return children[:-1].view(levels.shape)


def no_crossover(first: Any, second: Any) -> Any:
    """Holds the place of `mate` in searches that have none by default."""
    return first
