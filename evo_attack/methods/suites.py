"""Which methods a comparison runs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal, NamedTuple, get_args

from evo_attack.errors import InputError, require_choice, require_integer
from evo_attack.methods.base import Method
from evo_attack.methods.query_only import L2, Linf, Pixel
from evo_attack.methods.with_gradients import APGD, FGSM, LBFGS, PGD, SparsePGD
from evo_attack.threats import Amount

Family = Literal["pixel", "linf", "l2"]
LAST_BUDGET_FACTOR = 5


class Entry(NamedTuple):
    """A method, and whether it is to see labels alone, get only the survivors, or have help."""

    method: Method
    labels_only: bool = False
    last: bool = False
    with_surrogate: bool = False

    @property
    def sees(self) -> str:
        if self.method.needs_gradients:
            return "gradients"
        if self.with_surrogate:
            return "surrogate"
        return "labels" if self.labels_only or self._search == "random" else "scores"

    @property
    def title(self) -> str:
        """Its name, with the settings that neither the threat nor a default gives."""
        usual: dict[str, Any] = (
            {f.name: f.default for f in fields(self.method)} if is_dataclass(self.method) else {}
        )
        own = [
            f"{name}={value}"
            for name, value in self.method.describe().items()
            if name in usual
            and name not in ("eps", "norm", "pixels", "size", "search", "threat")
            and value != usual[name]
        ]
        return ", ".join([self.name, *own, *["last search"] * self.last])

    @property
    def name(self) -> str:
        name = type(self.method).__name__
        titles = {"random": "Random search", "guided": name}
        return titles.get(self._search, f"{name} ({self._search.upper()})")

    @property
    def _search(self) -> str:
        return (
            getattr(self.method, "search", "guided")
            if getattr(self.method, "built_in", False)
            else "guided"
        )


class Suite(NamedTuple):
    """The `entries` attack every image. Then each of the `last` attacks its threat's survivors."""

    entries: Sequence[Entry]
    last: Sequence[Entry] = ()
    last_budget: int = 0

    def searches(self, budget: int) -> list[tuple[Method, int]]:
        """Each method that one image may get, with its budget."""
        return [
            (entry.method, self.last_budget if entry.last else budget)
            for entry in (*self.entries, *self.last)
        ]

    def with_surrogate(self) -> Suite:
        """Each method that can use one runs twice: first with it, and then without."""
        entries = []
        for entry in self.entries:
            if entry.method.takes_surrogate and not entry.labels_only:
                entries.append(entry._replace(with_surrogate=True))
            entries.append(entry)
        return self._replace(entries=entries)


@dataclass(frozen=True)
class Threats:
    """The threats of a comparison.

    Attributes:
        threats: Which kinds to run.
        pixels: The numbers of pixels.
        linf: The L-infinity bounds, such as 8/255.
        l2: The L2 bounds.
        last_budget: The queries for each image that has survived every method, in one last
            search. By default five times the budget; 0 leaves that search out.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> ea.Threats("linf", linf="4/255").linf
        ('4/255',)
    """

    threats: tuple[Family, ...] = ("pixel", "linf", "l2")
    pixels: tuple[int, ...] = (1, 3)
    linf: tuple[Amount, ...] = ("2/255", "8/255")
    l2: tuple[Amount, ...] = (0.25, 0.5)
    last_budget: int | None = None

    def __post_init__(self) -> None:
        for name in ("threats", "pixels", "linf", "l2"):
            value = getattr(self, name)
            object.__setattr__(
                self, name, tuple(value) if isinstance(value, list | tuple) else (value,)
            )
        for family in self.threats:
            require_choice("threats", family, get_args(Family))
        if self.last_budget is not None:
            require_integer("last_budget", self.last_budget, least=0)
        if not self.entries():
            raise InputError("There is no threat to compare.")

    def entries(self) -> list[Entry]:
        """For each threat and bound: with gradients, with scores, with labels, and at random."""
        entries = []
        for k in self.pixels if "pixel" in self.threats else ():
            entries += [Entry(m) for m in (SparsePGD(k), Pixel(k), Pixel.paper(k))]
            entries += [Entry(Pixel(k), True), Entry(Pixel(k, "random"))]
        for eps in self.linf if "linf" in self.threats else ():
            entries += [Entry(m) for m in (FGSM(eps), PGD(eps), APGD(eps), Linf(eps))]
            entries += [Entry(Linf(eps), True), Entry(Linf(eps, "random"))]
        for eps in self.l2 if "l2" in self.threats else ():
            entries += [
                Entry(LBFGS(eps)),
                Entry(APGD(eps, "l2")),
                Entry(L2(eps)),
                Entry(L2(eps), True),
                Entry(L2(eps, "random")),
            ]
        return list(dict.fromkeys(entries))

    def suite(self, budget: int) -> Suite:
        """Its last searches go from small bounds to large, at which their successes count too."""
        guided = [
            entry._replace(last=True)
            for entry in self.entries()
            if entry.sees == "scores" and getattr(entry.method, "search", None) == "guided"
        ]
        guided.sort(key=lambda entry: (entry.method.name, entry.method.threat.bound))
        last_budget = LAST_BUDGET_FACTOR * budget if self.last_budget is None else self.last_budget
        return Suite(self.entries(), guided if last_budget else [], last_budget)
