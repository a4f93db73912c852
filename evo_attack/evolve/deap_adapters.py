"""DEAP's own operators, which take lists of individuals, at steps that take tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from deap.base import Fitness
from torch import Generator, Tensor

from evo_attack.errors import InputError, described
from evo_attack.evolve.operators import integers, pick
from evo_attack.randomness import exclusive_global_generators


class _Higher(Fitness):
    weights = (1.0,)


class Individual(list):
    """What `deap.creator` would make, without its globals."""

    def __init__(self, genes: Any) -> None:
        super().__init__(genes.tolist() if isinstance(genes, np.ndarray) else genes)
        self.fitness = _Higher()


def deap_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark an operator as written in DEAP's style. Those of `deap.tools` need no mark.

    Args:
        function: A mutation, crossover or selection that works on individuals.

    Returns:
        The same operator, to register on a toolbox.

    Example:
        >>> @ea.deap_operator
        ... def reverse(individual):
        ...     individual.reverse()
        ...     return (individual,)
    """
    marked = partial(function)
    vars(marked).update(takes_individuals=True, __name__=getattr(function, "__name__", "it"))
    return marked


def takes_individuals(function: Any) -> bool:
    if getattr(function, "takes_individuals", False):
        return True
    if isinstance(function, partial):
        return takes_individuals(function.func)
    return str(getattr(function, "__module__", "")).startswith("deap.tools")


class StockOperator:
    """Calls one on the last axis of a tensor. Whole-number genes are rounded afterwards."""

    def __init__(self, step: str, operator: Callable[..., Any], generator: Generator) -> None:
        self._step, self._operator, self._generator = step, operator, generator

    def mutate(self, genes: Tensor) -> Tensor:
        with self._calling(genes):
            self._require_within_bounds(genes)
            return _like(genes, [self._operator(one)[0] for one in _individuals(genes)])

    def mate(self, first: Tensor, second: Tensor) -> Tensor:
        """The first child of each pair."""
        with self._calling(first):
            self._require_within_bounds(first)
            pairs = zip(_individuals(first), _individuals(second), strict=True)
            return _like(first, [self._operator(*pair)[0] for pair in pairs])

    def select(self, fitness: Tensor, count: int) -> Tensor:
        """(..., count) places on the last axis, with repeats if the operator chooses fewer."""
        # Selection in proportion to fitness needs it positive.
        least = fitness.nan_to_num(torch.inf, torch.inf, torch.inf).amin(-1, keepdim=True)
        positive, chosen = (fitness - least + 1e-6).nan_to_num(0, 0, 0), []
        with self._calling(fitness):
            for values in positive.reshape(-1, fitness.shape[-1]).tolist():
                members = [Individual([place]) for place in range(len(values))]
                for member, value in zip(members, values, strict=True):
                    member.fitness.values = (value,)
                places = [member[0] for member in self._operator(members, count) or members]
                chosen.append([places[turn % len(places)] for turn in range(count)])
        return torch.tensor(chosen, device=fitness.device).view(*fitness.shape[:-1], count)

    def select_survivors(
        self, parents: Tensor, parent_fitness: Tensor, children: Tensor, child_fitness: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As many as there are parents, from the parents and the children together."""
        fitness = torch.cat([parent_fitness, child_fitness], 1)
        chosen = self.select(fitness, parents.shape[1])
        return pick(torch.cat([parents, children], 1), chosen), pick(fitness, chosen)

    def _require_within_bounds(self, genes: Tensor) -> None:
        """Bounds meant for another scale would crush every gene, and so cripple the search."""
        settings, values = getattr(self._operator, "keywords", {}), genes.cpu().numpy()
        if np.any(values < settings.get("low", -np.inf)) or np.any(
            values > settings.get("up", np.inf)
        ):
            raise ValueError("some genes lie outside its low and up")

    @contextmanager
    def _calling(self, values: Tensor) -> Iterator[None]:
        try:
            with exclusive_global_generators(int(integers(self._generator, 2**31))):
                yield
        except (TypeError, ValueError, IndexError, ArithmeticError, RuntimeError) as error:
            raise InputError(
                f"The DEAP operator registered as {self._step} failed ({described(error)}). It was "
                f"given {values.shape[-1]} values at a time, from {float(values.min()):g} to "
                f"{float(values.max()):g}. Check that it suits this step, and its settings."
            ) from error


def _individuals(genes: Tensor) -> list[Individual]:
    return list(map(Individual, genes.reshape(-1, genes.shape[-1]).tolist()))


def _like(genes: Tensor, individuals: list[Individual]) -> Tensor:
    values = torch.tensor(individuals, dtype=torch.float64, device="cpu").view(genes.shape)
    if not genes.is_floating_point():
        least, most = (
            (0, 1)
            if genes.dtype == torch.bool
            else (torch.iinfo(genes.dtype).min, torch.iinfo(genes.dtype).max)
        )
        values = values.round().clamp(least, most)
    return values.to(genes.dtype).to(genes.device)
