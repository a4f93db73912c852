"""What an audit's searches have shown about each image: its least changes, and where it held."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from evo_attack.results.attack import Detail, Result, Status
from evo_attack.results.comparison import Trial, ended_so
from evo_attack.results.verdicts import first_that_holds
from evo_attack.threats import Threat

THOROUGH_BUDGET = 5000
"""What a default comparison spends on each survivor."""
LEAST_EFFORT = 50
"""Queries per survivor, below which the searches at a bound show nothing."""
SHRINKING = 0.25
"""The least noise that queries find falls with about this power of their number."""
_ERRORS = (Detail.INVALID, Detail.FAILED, Detail.OUT_OF_BOUND)


@dataclass(eq=False)
class LeastChanges:
    """Each tensor has a row per image.

    Attributes:
        distance: By kind of threat, the least that has fooled; infinite where none has.
        found_by: The place of the trial that found it, or -1.
    """

    trials: list[Trial]
    distance: dict[str, Tensor] = field(default_factory=dict)
    found_by: dict[str, Tensor] = field(default_factory=dict)

    @property
    def whole_runs(self) -> list[Result]:
        """Those that attacked every image."""
        return [trial.result for trial in self.trials if trial.result and not trial.entry.last]

    @property
    def first(self) -> Result:
        return self.whole_runs[0]

    @property
    def ceilings(self) -> dict[str, Threat]:
        """For each kind of threat that was searched, the largest change that counts."""
        return {result.method.threat.name: result.method.threat for result in self.whole_runs[::-1]}

    @property
    def attacked(self) -> Tensor:
        """A model whose answers vary may be right on an image in only some of the runs."""
        return torch.stack([result.attacked for result in self.whole_runs]).all(0)

    def add_latest(self, originals: Tensor, threats: list[Threat]) -> None:
        """A success counts under every kind of threat that it lies within."""
        if (result := self.trials[-1].result) is None:
            return
        places = torch.searchsorted(self.first.index, result.index)[result.success]
        pair = originals[places], result.adversarial[result.success]
        for threat in threats:
            none = torch.full((len(originals),), torch.inf, dtype=torch.float64, device="cpu")
            least = self.distance.setdefault(threat.name, none)
            found_by = self.found_by.setdefault(threat.name, torch.full_like(none, -1).long())
            distance = threat.distance(*pair).double() if len(places) else least[:0]
            better = (distance <= threat.bound) & (distance < least[places])
            least[places[better]], found_by[places[better]] = distance[better], len(self.trials) - 1

    def survivors(self, threat: Threat) -> Tensor:
        """Those that are neither fooled within its bound, nor have held at a larger one."""
        return (
            self.attacked & (self.distance[threat.name] > threat.bound) & ~self._held(threat, True)
        )

    def statuses(self, threat: Threat, searched: list[Threat]) -> list[Status]:
        """A doubt at one of the `searched` bounds holds at the larger ones too."""
        family = [trial for trial in self.trials if trial.threat.name == threat.name]
        within = [own for own in family if own.entry.last and own.threat.bound <= threat.bound]
        doubted = self._where(within, Detail.UNCONFIRMED)
        for smaller in searched:
            if smaller.name == threat.name and smaller.bound <= threat.bound:
                doubted |= self._likely_to_fall(smaller) | self._within_reach(smaller)
        holding = {
            Status.ALREADY_WRONG: ~self.attacked,
            Status.FOOLED: self.distance[threat.name] <= threat.bound,
            Status.ERROR: torch.stack([self._where(family, error) for error in _ERRORS]).any(0),
            Status.BUDGET_SPENT: self._held(threat) & ~doubted,
            Status.INCONCLUSIVE: torch.ones_like(doubted),
        }
        statuses = list(holding)
        return [statuses[at] for at in first_that_holds(list(holding.values()))]

    def by_queries(self, threat: Threat) -> list[Result]:
        """The search of its survivors that had no help, if there was one."""
        return [
            trial.result
            for trial in self.trials
            if trial.result and trial.entry.last and trial.threat == threat
            and trial.entry.sees == "scores"
        ]  # fmt: skip

    def _held(self, threat: Threat, only_larger: bool = False) -> Tensor:
        """Where a search at such a bound was conclusive, and the one by queries had its turn."""
        held = torch.zeros_like(self.attacked)
        searches = [t for t in self.trials if t.entry.last and t.threat.name == threat.name]
        for trial in searches:
            bound = trial.threat.bound
            enough = bound > threat.bound if only_larger else bound >= threat.bound
            if enough and trial.entry.sees == "scores" and trial.result:
                same = [own for own in searches if own.threat == trial.threat]
                if sum(own.result.settings["budget"] for own in same if own.result) < LEAST_EFFORT:
                    continue
                had_turn = torch.isin(self.first.index, trial.result.index)
                for missed in (Detail.CUT_OFF, Detail.LEFT_TO_OTHERS):
                    had_turn &= ~self._where([trial], missed)
                held |= self._where(same, Status.BUDGET_SPENT) & had_turn
        return held

    def _likely_to_fall(self, threat: Threat) -> Tensor:
        """A search that was still fooling images would go on at the pace of its last two doublings.

        So many of the survivors with the least changes are in doubt.
        """
        least = self.distance[threat.name]
        left, count = (self.attacked & (least > threat.bound)).nonzero()[:, 0], 0
        for result in self.by_queries(threat):
            budget = result.settings["budget"]
            late = int((result.success & (4 * result.first_success > budget)).sum())
            count = int(late / 2 * max(math.log2(THOROUGH_BUDGET / budget), 0))
        nearest = left[least[left].argsort(stable=True)[:count]]
        return torch.zeros_like(self.attacked).index_fill_(0, nearest, True)

    def _within_reach(self, threat: Threat) -> Tensor:
        """Where noise by queries alone came so near that a thorough search may reach the bound."""
        searches = [
            trial
            for trial in self.trials
            if trial.entry.last and trial.threat.name == threat.name in ("linf", "l2")
            and trial.threat.bound >= threat.bound and trial.result
        ]  # fmt: skip
        budgets = [
            t.result.settings["budget"] for t in searches if t.result and t.sees != "gradients"
        ]
        reach = (THOROUGH_BUDGET / max(budgets, default=THOROUGH_BUDGET)) ** SHRINKING
        by_gradients = self._where(
            [t for t in searches if t.sees == "gradients"], Status.BUDGET_SPENT
        )
        return (self.distance[threat.name] <= reach * threat.bound) & ~by_gradients

    def _where(self, trials: list[Trial], outcome: Status | Detail) -> Tensor:
        return ended_so(self.first.index, trials, outcome)
