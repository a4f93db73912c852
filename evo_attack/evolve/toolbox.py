"""A search's steps on a DEAP toolbox, where users swap them."""

from collections.abc import Callable
from typing import Any

from deap.base import Toolbox
from torch import Generator

from evo_attack.errors import InputError, listed
from evo_attack.evolve.deap_adapters import StockOperator, takes_individuals

Operators = dict[str, Callable[..., Any]]
Customise = Callable[[Toolbox], None]


class SearchToolbox(Toolbox):
    """It refuses an operator that its search would never call, which would be silently ignored."""

    def __init__(self, search: str, operators: Operators) -> None:
        self._stock = set[str]()
        super().__init__()
        for name, operator in operators.items():
            self.register(name, operator)
        self._search, self._steps = search, tuple(operators)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_steps" in vars(self):
            self._require_step(name)
            (self._stock.add if takes_individuals(value) else self._stock.discard)(name)
        super().__setattr__(name, value)

    def decorate(self, alias: str, *decorators: Any) -> None:
        """A decorated DEAP operator still takes individuals."""
        self._require_step(alias)
        was_stock = {alias} & self._stock
        super().decorate(alias, *decorators)
        self._stock.update(was_stock)

    def adapt(self, adapters: Operators, generator: Generator) -> None:
        """Put each operator that takes individuals behind the adapter for its step."""
        if missing := [name for name in self._steps if name not in vars(self)]:
            raise InputError(f"The search {self._search} cannot do without {listed(missing)}.")
        for name in sorted(self._stock):
            if name not in adapters:
                steps = listed([step for step in self._steps if step in adapters]) or "no step"
                raise InputError(
                    f"In the search {self._search}, {name} must work on tensors. DEAP's own "
                    f"operators can serve as: {steps}."
                )
            self.register(name, adapters[name], StockOperator(name, getattr(self, name), generator))

    def _require_step(self, name: str) -> None:
        if name not in self._steps:
            raise InputError(
                f"The search {self._search} never calls {name!r}. It calls: "
                f"{', '.join(self._steps)}."
            )
