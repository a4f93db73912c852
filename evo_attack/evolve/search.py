"""The state of many searches at once, and its place on a DEAP toolbox."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from deap.base import Toolbox
from deap.tools import Logbook
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.deap_adapters import StockOperator
from evo_attack.evolve.evaluator import Evaluator
from evo_attack.evolve.toolbox import Customise, Operators, SearchToolbox


class PerSearch:
    """State whose `per_search` attributes have one row for each search that is still running."""

    per_search: tuple[str, ...] = ()

    def retire(self, staying: Tensor) -> None:
        for name in self.per_search:
            value = getattr(self, name)
            if isinstance(value, PerSearch):
                value.retire(staying)
            else:
                setattr(self, name, value.index_select(0, staying))


class Search[E: Evaluator](PerSearch, ABC):
    """What to try next, for all the images of a work unit at once.

    A subclass gives `generate`, `render` and `update`. It draws only from `generator`, so that a
    seed fixes it and a run can be resumed. The evaluator keeps the budget and the mask, confirms
    successes, and retires the searches that have finished.

    Args:
        evaluator: The one that `Method.make_search` was given.

    Attributes:
        per_search: The attributes that have one row per search. Retired searches' rows are dropped.
        searches: How many are still running.
        shape: Of an image: (channels, height, width).
        learns: Whether the answers steer it at all.
        learns_from_labels: Whether it is made for answers that seldom change.
        falls_back_on_labels: Whether the images on which coarse answers leave it blind go back to
            its method, which then finds `labels_only` set.
        informative_share: Of its answers, the share that must show a change. With fewer it drifts.
        has_an_end: Whether it has a set number of steps, which the budget must allow.
        is_exhaustive: Whether it ends only when it has tried every candidate.

    Example:
        >>> class Brightness(ea.Search):
        ...     def generate(self):
        ...         levels = int(self.evaluator.threat.bound)
        ...         genes = torch.empty(self.searches, 4, 1, 1, 1, device=self.generator.device)
        ...         return genes.random_(levels + 1, generator=self.generator)
        ...
        ...     def render(self, images, genes):
        ...         return (images + genes).clamp(0, 255).byte()
        ...
        ...     def update(self, genes, fitness):
        ...         pass
    """

    learns: ClassVar[bool] = True
    learns_from_labels: ClassVar[bool] = False
    falls_back_on_labels: ClassVar[bool] = False
    informative_share: ClassVar[float] = 0.25
    has_an_end: ClassVar[bool] = False
    is_exhaustive: ClassVar[bool] = False
    toolbox: Toolbox

    def __init__(self, evaluator: E) -> None:
        self.evaluator, self.generator = evaluator, evaluator.generator
        self.shape = self.channels, self.height, self.width = evaluator.oracle.shape

    def operators(self) -> Operators:
        """The steps of its own that it calls through `toolbox`, by name."""
        return {}

    def adapters(self) -> Operators:
        """For each step that DEAP's own operators can serve: the step, given one of them first."""
        return {"mutate": StockOperator.mutate, "mate": StockOperator.mate}

    def make_toolbox(self, customise: Customise | None) -> Toolbox:
        """The caller owns it. The search refers to it weakly, so dropping it frees both."""
        steps = {name: getattr(self, name) for name in ("generate", "evaluate", "update", "render")}
        toolbox = SearchToolbox(type(self).__name__, steps | self.operators())
        if customise:
            customise(toolbox)
            toolbox.adapt(self.adapters(), self.generator)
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
        """uint8 (N, C, H, W), one image for each of N genomes.

        An attack calls it as `render(images, genes)`, where `images` holds a copy of each genome's
        original, free to change. Fooling calls it as `render(genes)`.
        """

    def evaluate(self, genes: Any) -> Tensor:
        """The (searches, offspring) fitness, at one query for each genome."""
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
