"""The one generation loop."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from deap.base import Toolbox
from deap.tools import Logbook


class Supervisor(Protocol):
    """What DEAP lacks: budgets, goals, and the retiring of searches that have finished."""

    @property
    def running(self) -> bool: ...

    def settle(self, toolbox: Toolbox) -> dict[str, float]:
        """Close a generation, and return its line for the logbook."""


S = TypeVar("S", bound=Supervisor)


def evolve(
    toolbox: Toolbox, supervisor: S, on_generation: Callable[[S], None], logbook: Logbook
) -> None:
    """Run a toolbox's `generate`, `evaluate` and `update` until the supervisor stops it."""
    while supervisor.running:
        genes = toolbox.generate()
        fitness = toolbox.evaluate(genes)
        toolbox.update(genes, fitness)
        logbook.record(generation=len(logbook), **supervisor.settle(toolbox))
        on_generation(supervisor)


def release(toolbox: Toolbox) -> None:
    """Free a finished search's tensors now. It and its toolbox refer to each other."""
    vars(toolbox).clear()
