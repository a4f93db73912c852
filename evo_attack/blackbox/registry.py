"""Which search serves which method."""

from torch import Generator

from evo_attack.blackbox.pixel_de import DifferentialEvolution, RandomPixels
from evo_attack.blackbox.pixel_guided import FewPixels, OnePixel
from evo_attack.evolve.referee import Referee
from evo_attack.evolve.search import Search
from evo_attack.methods import Method, Pixel


def start_search(method: Method, referee: Referee, generator: Generator) -> Search:
    assert isinstance(method, Pixel)
    guided = OnePixel if method.pixels == 1 else FewPixels
    searches = {"guided": guided, "de": DifferentialEvolution, "random": RandomPixels}
    return searches[method.search](method, referee, generator)
