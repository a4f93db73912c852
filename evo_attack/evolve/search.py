"""The state of many searches at once, and its place on a DEAP toolbox."""

from abc import ABC, abstractmethod
from typing import ClassVar

from deap.base import Toolbox
from torch import Generator, Tensor

from evo_attack.evolve.referee import Referee
from evo_attack.goals import Goal


class PerSearch:
    """State whose `per_search` attributes have one row for each search that is still running."""

    per_search: ClassVar[tuple[str, ...]] = ()

    def retire(self, staying: Tensor) -> None:
        for name in self.per_search:
            value = getattr(self, name)
            if isinstance(value, PerSearch):
                value.retire(staying)
            else:
                setattr(self, name, value.index_select(0, staying))


class Search(PerSearch, ABC):
    """One search per active image. Operators are called through `toolbox`, to be swappable.

    Attributes:
        learns: Whether the answers steer it at all.
        learns_from_labels: Whether it is made for answers that seldom change.
        has_an_end: Whether it has a set number of steps, which the budget must allow.
        is_exhaustive: Whether it ends only when it has tried every candidate.
    """

    follows_gradients: ClassVar[bool] = False
    learns: ClassVar[bool] = True
    learns_from_labels: ClassVar[bool] = False
    has_an_end: ClassVar[bool] = False
    is_exhaustive: ClassVar[bool] = False
    measure = staticmethod(Goal.fitness)

    def __init__(self, referee: Referee, generator: Generator) -> None:
        self.referee, self.generator = referee, generator
        self.channels, self.height, self.width = referee.oracle.shape
        self.toolbox = Toolbox()
        for name in ("generate", "evaluate", "update", "render", "retire"):
            self.toolbox.register(name, getattr(self, name))

    @property
    def searches(self) -> int:
        return len(self.referee.active)

    @abstractmethod
    def generate(self) -> Tensor:
        """The next (searches, brood, ...) genes."""

    @abstractmethod
    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        """One uint8 candidate per genome. `images` is a copy of the originals, free to change."""

    def evaluate(self, genes: Tensor) -> Tensor:
        return self.referee.evaluate(genes, self.toolbox.render, self.measure)

    @abstractmethod
    def update(self, genes: Tensor, fitness: Tensor) -> None:
        """Learn from (searches, brood) fitness: higher is better, minus infinity is no answer."""
