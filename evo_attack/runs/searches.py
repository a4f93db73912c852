"""Which search serves which method."""

from collections.abc import Callable
from typing import Any

from torch import Generator

from evo_attack.blackbox.blind import BlindSearch
from evo_attack.blackbox.l2 import CoarseCma, SlopeFollowing
from evo_attack.blackbox.linf import SignedNoise
from evo_attack.blackbox.linf_labels import ShrinkingRadius
from evo_attack.blackbox.patch import MovingPatch
from evo_attack.blackbox.pixel_de import DifferentialEvolution, RandomPixels
from evo_attack.blackbox.pixel_shrinking import ShrinkingPixels
from evo_attack.errors import Unsupported
from evo_attack.evolve.pixel_swaps import FewPixels, OnePixel
from evo_attack.evolve.referee import Referee
from evo_attack.evolve.search import Search
from evo_attack.methods import FGSM, L2, LBFGS, PGD, Linf, Method, Patch, Pixel, SparsePGD
from evo_attack.whitebox.fgsm import FastGradientSign
from evo_attack.whitebox.pgd import ProjectedGradient
from evo_attack.whitebox.sparse_pgd import SparseGradient

StartSearch = Callable[[Any, Referee, Generator], Search]


def start_search(method: Method, referee: Referee, generator: Generator) -> Search:
    return _search_for(method, referee)(method, referee, generator)


def _search_for(method: Method, referee: Referee) -> StartSearch:
    """The user names the threat, and what the model's answers tell decides the search."""
    match method:
        case Linf(search="random") | L2(search="random") | Patch(search="random"):
            return BlindSearch
        case Linf() if referee.labels_only and referee.goal.targeted:
            raise Unsupported(
                "A targeted Linf search needs scores, but the model gives only labels: no noise "
                "leads towards a chosen class. Leave out the target, or use Pixel or Patch."
            )
        case Linf():
            return ShrinkingRadius if referee.coarse and not referee.goal.targeted else SignedNoise
        case L2() if referee.labels_only:
            raise Unsupported(
                "L2 needs scores, but the model gives only labels. Linf can do without."
            )
        case L2():
            return CoarseCma if method.search == "cma" else SlopeFollowing
        case Patch():
            return MovingPatch
        case Pixel(shrink=True) if method.pixels > 1:
            return ShrinkingPixels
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
            from evo_attack.whitebox.lbfgs import BoxConstrained  # SciPy is slow to import

            return BoxConstrained
    raise TypeError(f"No search serves {method!r}.")
