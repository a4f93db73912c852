"""Variation and selection on whole tensors, shaped (searches, brood, genes).

Each operator is a plain function that takes its random generator and leaves its inputs alone.
"""

import torch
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


def gaussian_kernel(side: int, reach: float, device: torch.device) -> Tensor:
    """(side, side) weights, 1 on the diagonal, that spread a lesson over `reach` steps."""
    steps = torch.arange(side, device=device)
    exponents = ((steps[:, None] - steps) / reach) ** 2 / 2
    # Far tails would become denormal numbers, on which CPUs are very slow.
    return (-exponents).exp().where(exponents < 12, 0)


def pick(brood: Tensor, chosen: Tensor) -> Tensor:
    """For each search, the members of its brood at `chosen`: (searches,) or (searches, count)."""
    searches = torch.arange(len(brood), device=brood.device)
    return brood[searches.view(-1, *[1] * (chosen.ndim - 1)), chosen]


def brood_size(queries: int, most: int = 128) -> int:
    """Broods grow with the queries spent: easy images stay cheap, and hard ones fill the device."""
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


def mutate_polynomial(genes: Tensor, generator: Generator, rate: float, index: float) -> Tensor:
    """Move each gene with probability `rate`, and clip to [0, 1]. Larger `index`, smaller steps."""
    # A draw below `rate` is uniform again once divided by it, so one draw serves both purposes.
    draws = uniform(generator, *genes.shape).mul_(2 / rate).sub_(1)
    steps = (1 - draws.abs()).clamp_(min=1e-9 ** min(1, index + 1)).pow_(1 / (index + 1))
    steps.neg_().add_(1)
    return steps.copysign_(draws).mul_(draws < 1).add_(genes).clamp_(0, 1)
