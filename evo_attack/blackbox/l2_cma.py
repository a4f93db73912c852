"""The L2 search by stock CMA-ES."""

import math

import numpy as np
import torch.nn.functional as F
from deap import cma
from torch import Tensor

from evo_attack.blackbox.strategies import StockStrategies
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.grid import onto_sphere

CMA_SIDE = 8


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
