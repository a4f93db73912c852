"""The judge of an attack's searches. No method grades itself."""

from collections.abc import Callable

import torch
from deap.base import Toolbox
from torch import Tensor

from evo_attack.answers import ABSENT, Answers
from evo_attack.evolve.repeats import REPEATS, majority
from evo_attack.goals import Goal
from evo_attack.methods import Method
from evo_attack.oracle import Oracle

Render = Callable[[Tensor, Tensor], Tensor]
"""Maps a private copy of (N, C, H, W) originals, and one genome for each, to uint8 candidates."""
Measure = Callable[[Goal, Tensor], Tensor]


class Referee:
    """Evaluates candidates, confirms successes and retires searches.

    Attributes:
        active: The rows still searching, in the order in which the toolbox holds them.
        fooled: Per row, whether `adversarial` holds a confirmed success.
        outputs: Per row, the model's numbers for that success, or else for the original.
        moved: Per row, whether any candidate changed the margin.
        exhausted: Per row, whether the search ran out of new candidates.
        stale: Whether something learned about the model voids these searches.
    """

    def __init__(
        self,
        oracle: Oracle,
        method: Method,
        originals: Tensor,
        goal: Goal,
        clean_outputs: Tensor,
        active: Tensor,
    ) -> None:
        self.oracle, self.method, self.originals, self.goal = oracle, method, originals, goal
        self.clean = oracle.read(clean_outputs)
        self.outputs = clean_outputs.clone()
        self.adversarial = originals.clone()
        self._clean_margin = goal.margin(self.clean.scores)
        self._assumptions = self._current_assumptions()
        self.reserve = REPEATS if oracle.varies else 1
        self.fooled, self.moved, self.exhausted, self.saw_invalid, self.saw_gradient = torch.zeros(
            (5, len(originals)), dtype=torch.bool, device=oracle.device
        )
        self._bound = torch.full_like(self._clean_margin, method.bound, dtype=torch.float64)
        # The unconfirmed candidate, with its strength, margin and class.
        self._candidate = originals.clone()
        self._strength = torch.full_like(self._clean_margin, -torch.inf)
        self._margin = torch.zeros_like(self._clean_margin)
        self._predicted = torch.zeros_like(goal.classes)
        self._margin_kind, self._unconfirmed = oracle.reading.kind, False
        self.active = active[self._can_go_on()[active]]
        # Rounded scores may show no second class, and then give a search nothing to climb.
        lone = ((self.clean.scores > ABSENT + 1).sum(1) == 1) & self.clean.normalised
        self.coarse = bool(lone[active].sum() > len(active) / 4)
        oracle.graded |= bool((self.clean.valid & ~(lone & (self.clean.confidence == 1))).any())
        self.labels_only = not oracle.graded

    @property
    def stale(self) -> bool:
        return self._assumptions != self._current_assumptions()

    @property
    def running(self) -> bool:
        return len(self.active) > 0 and not self.stale

    def clean_fitness(self, measure: Measure = Goal.fitness) -> Tensor:
        return measure(self.goal, self.clean.scores)[self.active].float()

    def evaluate(
        self,
        genes: Tensor,
        render: Render,
        measure: Measure = Goal.fitness,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """The (active, brood) fitness of (active, brood, ...) genes.

        It is minus infinity for a child that was not `wanted`, did not fit the budget, or got no
        valid answer. A search that wants no child is over.
        """
        if wanted is None:
            wanted = torch.ones(genes.shape[:2], dtype=torch.bool, device=genes.device)
        else:
            self.end_searches(~wanted.any(1))
        fitness = torch.full(wanted.shape, -torch.inf, device=genes.device)
        granted = self.oracle.grant(self.active, wanted, self.reserve).nonzero()
        for start in range(0, len(granted), self.oracle.chunk_size):
            search, child = granted[start : start + self.oracle.chunk_size].unbind(1)
            rows = self.active[search]
            candidates = render(self.originals.index_select(0, rows), genes[search, child])
            answers = self.oracle.ask(candidates, rows)
            self.consider(candidates, rows, answers)
            values = measure(self.goal[rows], answers.scores).float()
            fitness[search, child] = values.masked_fill(~answers.valid, -torch.inf)
        return fitness

    def consider(self, candidates: Tensor, rows: Tensor, answers: Answers) -> None:
        """Keep each row's best fooling candidate within the bound, the first of a tie."""
        margin = self.goal[rows].margin(answers.scores)
        self.saw_invalid.index_add_(0, rows, ~answers.valid)
        self.moved.index_add_(0, rows, answers.valid & (margin != self._clean_margin[rows]))
        fooling = (answers.valid & (margin > 0)).nonzero()[:, 0]
        if len(fooling) == 0:
            return
        distance = self.method.distance(self.originals[rows[fooling]], candidates[fooling])
        strength = -distance if self.method.shrinks else answers.log_probabilities[fooling].amax(1)
        within = distance <= self._bound[rows[fooling]]
        strength = strength.to(self._strength.dtype).where(within, -torch.inf)
        best = self._strength.scatter_reduce(0, rows[fooling], strength, "amax")
        winners = fooling[
            (strength == best[rows[fooling]]) & (best > self._strength)[rows[fooling]]
        ]
        first = torch.full_like(self._predicted, len(rows))
        first.scatter_reduce_(0, rows[winners], winners, "amin")
        winners = first[first < len(rows)]
        self._unconfirmed = True
        self._strength, self._margin_kind = best, self.oracle.reading.kind
        self._candidate[rows[winners]] = candidates[winners]
        self._margin[rows[winners]] = margin[winners].to(self._margin.dtype)
        self._predicted[rows[winners]] = answers.predicted[winners]

    def end_searches(self, which: Tensor | bool = True) -> None:
        """For a method that has nothing left to try on these active searches."""
        self.exhausted[self.active] = which

    def settle(self, toolbox: Toolbox) -> dict[str, float]:
        staying = self._retire()
        if staying is not None:
            toolbox.retire(staying)
        queries, fooled = torch.stack([self.oracle.spent.sum(), self.fooled.sum()]).tolist()
        return {"queries": queries, "searching": len(self.active), "fooled": fooled}

    def _retire(self) -> Tensor | None:
        """Confirm what is due. If any search leaves, return the places of those that stay."""
        rows = self.active
        if self._unconfirmed:
            self._confirm(rows[self._due()[rows]])
            self._unconfirmed = bool(self._strength.amax() > -torch.inf)
        won = self._bound < 1 if self.method.shrinks else self.fooled
        goes_on = (self._can_go_on() & ~(won | self.exhausted))[rows]
        if goes_on.all():
            return None
        self.active = rows[goes_on]
        return goes_on.nonzero()[:, 0]

    def _due(self) -> Tensor:
        """Per row, whether its candidate is to be confirmed now."""
        due = self._strength > -torch.inf
        if self.goal.confidence is None:
            return due
        sure = self._strength.exp() >= self.goal.confidence
        return due & (sure | self.exhausted | ~self._can_go_on())

    def _can_go_on(self) -> Tensor:
        oracle = self.oracle
        return oracle.spent < (
            oracle.budget - self.reserve if oracle.left_in_run > self.reserve else 0
        )

    def _confirm(self, rows: Tensor) -> None:
        rows = rows[: self.oracle.left_in_run]
        if len(rows) == 0:
            return
        self._strength[rows] = -torch.inf
        candidates = self._candidate[rows]
        if self.oracle.varies:
            held, _, outputs = majority(
                self.oracle, candidates, rows, self.goal[rows], self.outputs[rows]
            )
        else:
            outputs = self.oracle.outputs(candidates, rows)
            answers = self.oracle.read(outputs)
            margin = self.goal[rows].margin(answers.scores)
            self.saw_invalid[rows] |= ~answers.valid
            self.oracle.varies = not self.stale and self._differ(rows, answers, margin)
            held = answers.valid & (margin > 0) & (not self.oracle.varies)
        held = held.nonzero()[:, 0]
        rows, candidates = rows[held], candidates[held]
        self.fooled[rows] = True
        self.outputs[rows], self.adversarial[rows] = outputs[held], candidates
        if self.method.shrinks:
            self._bound[rows] = self.method.distance(self.originals[rows], candidates).double() - 1

    def _differ(self, rows: Tensor, answers: Answers, margin: Tensor) -> bool:
        """Whether second answers differ from the first by more than arithmetic explains."""
        if self._margin_kind != self.oracle.reading.kind:
            return False
        top = answers.scores.amax(1)
        tolerance = self.oracle.rounding * (1 + top.abs() + margin.abs())
        earlier_top = answers.scores.gather(1, self._predicted[rows, None])[:, 0]
        change = torch.maximum((margin - self._margin[rows]).abs(), top - earlier_top)
        return bool((answers.valid & (change > tolerance)).any())

    def _current_assumptions(self) -> tuple[bool, str | None]:
        # With several outputs and no confidence to reach, every reading gives the same verdicts.
        matters = self.oracle.columns == 1 or self.goal.confidence is not None
        return self.oracle.varies, self.oracle.reading.kind if matters else None
