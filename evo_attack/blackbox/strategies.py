"""Stock DEAP strategies: one per image, their offspring pooled into one batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from evo_attack.errors import InputError
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.deap_adapters import Individual
from evo_attack.evolve.operators import integers
from evo_attack.evolve.search import AttackSearch
from evo_attack.randomness import exclusive_global_generators


class StockStrategies(AttackSearch):
    """`toolbox.strategy(genes)` makes an object with DEAP's `generate` and `update`.

    Such strategies breed from the global generators, which are seeded for each generation.
    """

    def __init__(self, evaluator: AttackEvaluator, genes: int) -> None:
        super().__init__(evaluator)
        self.genes = genes
        self.strategies: list[Any] = []

    def generate(self) -> Tensor:
        with exclusive_global_generators(int(integers(self.generator, 2**31))):
            # Made here, so that a user has had the chance to register another.
            self.strategies = self.strategies or [
                self.toolbox.strategy(self.genes) for _ in range(self.searches)
            ]
            self.offspring = [strategy.generate(Individual) for strategy in self.strategies]
        if (
            len({len(individuals) for individuals in self.offspring}) > 1
            or len(self.offspring[0][0]) != self.genes
        ):
            raise InputError(
                f"Strategies must breed equally many individuals of {self.genes} genes."
            )
        return torch.from_numpy(np.array(self.offspring, np.float32)).to(self.generator.device)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        for strategy, individuals, values in zip(
            self.strategies, self.offspring, fitness.tolist(), strict=True
        ):
            for individual, value in zip(individuals, values, strict=True):
                individual.fitness.values = (value,)
            strategy.update(individuals)

    def retire(self, staying: Tensor) -> None:
        self.strategies = [self.strategies[place] for place in staying.tolist()]
