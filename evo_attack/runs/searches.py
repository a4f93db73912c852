"""Which search serves which method."""

from collections.abc import Callable
from typing import Any

from torch import Generator

from evo_attack.blackbox.pixel_de import DifferentialEvolution, RandomPixels
from evo_attack.blackbox.pixel_guided import FewPixels, OnePixel
from evo_attack.evolve.referee import Referee
from evo_attack.evolve.search import Search
from evo_attack.methods import FGSM, LBFGS, PGD, Method, Pixel, SparsePGD
from evo_attack.whitebox.fgsm import FastGradientSign
from evo_attack.whitebox.lbfgs import BoxConstrained
from evo_attack.whitebox.pgd import ProjectedGradient
from evo_attack.whitebox.sparse_pgd import SparseGradient

StartSearch = Callable[[Any, Referee, Generator], Search]


def search_for(method: Method) -> StartSearch:
    match method:
        case Pixel(search="de"):
            return DifferentialEvolution
        case Pixel(search="random"):
            return RandomPixels
        case Pixel():
            return OnePixel if method.pixels == 1 else FewPixels
        case FGSM():
            return FastGradientSign
        case PGD():
            return ProjectedGradient
        case SparsePGD():
            return SparseGradient
        case LBFGS():
            return BoxConstrained
    raise TypeError(f"No search serves {method!r}.")
