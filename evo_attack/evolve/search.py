"""The state of many searches at once, and its place on a DEAP toolbox."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from deap.base import Toolbox
from deap.tools import Logbook
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.evaluator import Evaluator

E = TypeVar("E", bound=Evaluator)
Operators = dict[str, Callable[..., Any]]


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


class Search(PerSearch, ABC, Generic[E]):
    """One search per active image. Operators are called through `toolbox`, to be swappable.

    Attributes:
        learns: Whether the answers steer it at all.
        learns_from_labels: Whether it is made for answers that seldom change.
        has_an_end: Whether it has a set number of steps, which the budget must allow.
        is_exhaustive: Whether it ends only when it has tried every candidate.
    """

    learns: ClassVar[bool] = True
    learns_from_labels: ClassVar[bool] = False
    has_an_end: ClassVar[bool] = False
    is_exhaustive: ClassVar[bool] = False
    toolbox: Toolbox

    def __init__(self, evaluator: E) -> None:
        self.evaluator, self.generator = evaluator, evaluator.generator
        self.shape = self.channels, self.height, self.width = evaluator.oracle.shape

    def operators(self) -> Operators:
        """The steps of its own that it calls through `toolbox`, by name."""
        return {}

    def make_toolbox(self) -> Toolbox:
        """The caller owns it. The search refers to it weakly, so dropping it frees both."""
        toolbox = Toolbox()
        steps = {name: getattr(self, name) for name in ("generate", "evaluate", "update", "render")}
        for name, operator in (steps | self.operators()).items():
            toolbox.register(name, operator)
        self.toolbox = weakref.proxy(toolbox)
        return toolbox

    @property
    def searches(self) -> int:
        return len(self.evaluator.active)

    @abstractmethod
    def generate(self) -> Any:
        """The next (searches, offspring, ...) genes."""

    @abstractmethod
    def render(self, *arguments: Any, **named: Any) -> Tensor:
        """One uint8 candidate per genome. `images` is a copy of the originals, free to change."""

    def evaluate(self, genes: Any) -> Tensor:
        return self.evaluator.evaluate(genes, self.toolbox.render)

    @abstractmethod
    def update(self, genes: Any, fitness: Tensor) -> None:
        """Learn from (searches, offspring) fitness: higher is better, and -inf is no answer."""


AttackSearch = Search[AttackEvaluator]


def evolve(
    search: Search, toolbox: Toolbox, on_generation: Callable[[], None], logbook: Logbook
) -> None:
    """The one generation loop. It runs until the evaluator stops it."""
    evaluator = search.evaluator
    while evaluator.running:
        genes = toolbox.generate()
        fitness = toolbox.evaluate(genes)
        toolbox.update(genes, fitness)
        logbook.record(generation=len(logbook), **evaluator.settle(toolbox.render, search.retire))
        on_generation()
