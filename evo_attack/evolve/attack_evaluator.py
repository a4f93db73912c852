"""The judge of an attack's searches. No method grades itself."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Generator, Tensor

from evo_attack.criteria import Goal, TargetClass
from evo_attack.data.classes import NONE
from evo_attack.errors import QueriesExhausted
from evo_attack.evolve.evaluator import REPEATS, REPEATS_TO_BE_RIGHT, REPEATS_TO_FOOL, Evaluator
from evo_attack.evolve.evidence import Evidence
from evo_attack.oracle.answers import Answers, discrepancy, unit_of
from evo_attack.oracle.counting import Oracle
from evo_attack.threats import Threat

JITTER = 2e-6
"""Relative to the scores: what single precision changes by itself, from batch to batch."""

Render = Callable[[Tensor, Tensor], Tensor]
"""Maps a private copy of (N, C, H, W) originals, and one genome for each, to uint8 candidates."""
Measure = Callable[[Goal, Tensor], Tensor]


class AttackEvaluator(Evaluator):
    """Evaluates candidates, confirms successes and retires searches.

    Attributes:
        active: The rows still searching, in the order in which the search holds them.
        images: Per row, the original. `originals`, `goal` and `bound` have the active rows alone.
        fooled: Per row, whether `adversarial` holds a confirmed success.
        outputs: Per row, the model's numbers for that success, or else for the original.
        first_success: Per row, the queries up to its first success, confirmation included.
        evidence: What the answers have shown each search.
        exhausted: Per row, whether the search ran out of new candidates.
        unsteady: Per row, whether the model was wrong in most repeats of the original.
        measure: What `evaluate` returns as fitness. A search may choose another.
        stale: Whether something learned about the model voids these searches.
    """

    def __init__(
        self,
        oracle: Oracle,
        generator: Generator,
        threat: Threat,
        shrink: bool,
        images: Tensor,
        goals: Goal,
        clean_outputs: Tensor,
        active: Tensor,
    ) -> None:
        super().__init__(oracle, generator)
        self.threat, self.shrink, self.images, self.goals = threat, shrink, images, goals
        self.clean, self.unit = oracle.read(clean_outputs), unit_of(clean_outputs)
        self.outputs, self.adversarial = clean_outputs.clone(), images.clone()
        self.measure: Measure = Goal.fitness
        self._assumptions = self._current_assumptions()
        self.reserve = REPEATS if oracle.varies else 1
        self.fooled, self.exhausted, self.unsteady = torch.zeros(
            (3, len(images)), dtype=torch.bool, device=oracle.device
        )
        margin = goals.margin(self.clean.scores)
        resolution = JITTER * self.clean.scores.abs().amax(1)
        if oracle.varies and len(active):
            with suppress(QueriesExhausted):
                active = self._steady(active, resolution)
        self.evidence = Evidence(goals.signal(self.clean, margin), resolution)
        self.first_success = torch.full_like(margin, NONE, dtype=torch.int64)
        self._bounds = torch.full_like(margin, threat.bound, dtype=torch.float64)
        # The unconfirmed candidate, with its strength and the model's numbers for it.
        self._candidate, self._candidate_outputs = images.clone(), clean_outputs.clone()
        self._strength = torch.full_like(margin, -torch.inf)
        self._unconfirmed, self._offspring = False, 0
        self.active = active[self._can_go_on()[active]]
        # Rounded scores may show no second class, and then give a search nothing to climb.
        lone = self.clean.shown.sum(1) == 1
        self.coarse = bool(lone[active].sum() > len(active) / 4)
        oracle.note_grades(self.clean)
        self.labels_only = not oracle.graded

    @property
    def originals(self) -> Tensor:
        return self.images[self.active]

    @property
    def goal(self) -> Goal:
        return self.goals[self.active]

    @property
    def stale(self) -> bool:
        return self._assumptions != self._current_assumptions()

    @property
    def running(self) -> bool:
        return len(self.active) > 0 and not self.stale

    def clean_fitness(self) -> Tensor:
        return self.measure(self.goals, self.clean.scores)[self.active].float()

    def evaluate(self, genes: Tensor, render: Render, wanted: Tensor | None = None) -> Tensor:
        """The (active, offspring) fitness of (active, offspring, ...) genes.

        It is minus infinity for a child that was not `wanted`, did not fit the budget, or got no
        valid answer. A search that wants no child is over.
        """
        if wanted is None:
            wanted = torch.ones(genes.shape[:2], dtype=torch.bool, device=genes.device)
        else:
            self.end_searches(~wanted.any(1))
        self._offspring += genes.shape[1]
        fitness = torch.full(wanted.shape, -torch.inf, device=genes.device)
        granted = self.oracle.grant(self.active, wanted, self.reserve).nonzero()
        for start in range(0, len(granted), self.oracle.chunk_size):
            search, child = granted[start : start + self.oracle.chunk_size].unbind(1)
            rows = self.active[search]
            candidates = render(self.images.index_select(0, rows), genes[search, child])
            goal = self.goals[rows]
            answers = self.oracle.ask(candidates, rows, focus=goal.focus)
            self.consider(candidates, rows, answers)
            values = self.measure(goal, answers.scores).float()
            fitness[search, child] = values.masked_fill(~answers.valid, -torch.inf)
        return fitness

    def consider(self, candidates: Tensor, rows: Tensor, answers: Answers) -> None:
        """Keep each row's best fooling candidate within the bound, the first of a tie."""
        goal = self.goals[rows]
        margin = goal.margin(answers.scores)
        fools = margin > 0
        self.evidence.add_answers(rows, goal.signal(answers, margin), answers.valid)
        self.evidence.add_misses(margin.masked_fill(fools, -torch.inf), candidates, answers.outputs)
        fooling = (fools & answers.valid).nonzero()[:, 0]
        if len(fooling) == 0:
            return
        distance = self.threat.distance(self.images[rows[fooling]], candidates[fooling])
        strength = -distance if self.shrink else answers.log_probabilities[fooling].amax(1)
        within = distance <= self._bounds[rows[fooling]]
        strength = strength.to(self._strength.dtype).where(within, -torch.inf)
        best = self._strength.scatter_reduce(0, rows[fooling], strength, "amax")
        winners = fooling[
            (strength == best[rows[fooling]]) & (best > self._strength)[rows[fooling]]
        ]
        first = torch.full_like(self.first_success, len(rows))
        first.scatter_reduce_(0, rows[winners], winners, "amin")
        winners = first[first < len(rows)]
        self._unconfirmed, self._strength = True, best
        self._candidate[rows[winners]] = candidates[winners]
        self._candidate_outputs[rows[winners]] = answers.outputs[winners]

    def end_searches(self, which: Tensor | bool = True) -> None:
        """For a method that has nothing left to try on these active searches."""
        self.exhausted[self.active] = which

    def settle(
        self, render: Callable[..., Tensor], retire: Callable[[Tensor], None]
    ) -> dict[str, float]:
        self.evidence.generation += 1
        staying = self._retire()
        if staying is not None:
            retire(staying)
        queries, fooled = torch.stack([self.oracle.spent.sum(), self.fooled.sum()]).tolist()
        return {"queries": queries, "searching": len(self.active), "fooled": fooled}

    def _retire(self) -> Tensor | None:
        """Confirm what is due. If any search leaves, return the places of those that stay."""
        rows = self.active
        if self._unconfirmed:
            self._note_first_successes()
            self._confirm_successes(rows[self._due()[rows]])
            self._unconfirmed = bool(self._strength.amax() > -torch.inf)
        midway = self._offspring >= max(16, self.oracle.budget // 4)
        if midway and not (self._repeated or self.oracle.varies):
            # While there is still budget to start again, should the model prove to be random.
            self._repeat_a_miss()
        won = self._bounds < self.threat.smallest if self.shrink else self.fooled
        goes_on = (self._can_go_on() & ~(won | self.exhausted))[rows]
        if goes_on.all():
            return None
        self.active = rows[goes_on]
        return goes_on.nonzero()[:, 0]

    def _note_first_successes(self) -> None:
        """At the count that confirming them now would give. The search may go on before it does."""
        new = (self._strength > -torch.inf) & (self.first_success == NONE)
        confirming = REPEATS_TO_FOOL if self.oracle.varies else 1
        self.first_success = (self.oracle.spent + confirming).where(new, self.first_success)
        self.evidence.fooled_once |= new

    def _due(self) -> Tensor:
        """Per row, whether its candidate is to be confirmed now."""
        due = self._strength > -torch.inf
        if self.goals.confidence is None:
            return due
        sure = self._strength.exp() >= self.goals.confidence
        return due & (sure | self.exhausted | ~self._can_go_on())

    def _can_go_on(self) -> Tensor:
        oracle = self.oracle
        return oracle.spent < (
            oracle.budget - self.reserve if oracle.left_in_run > self.reserve else 0
        )

    def _rounds(self, images: int) -> int:
        return self.reserve

    def _steady(self, rows: Tensor, resolution: Tensor) -> Tensor:
        """The rows whose originals are right in most repeats. Their noise raises `resolution`."""
        stays = Goal(TargetClass(), targets=self.goals.labels[rows])
        judge = partial(self._margins, stays)
        values = self._confirm(
            self.images[rows], rows, judge, focus=stays.focus, needed=REPEATS_TO_BE_RIGHT
        ).values
        self.unsteady[rows] = (values <= 0).sum(0) > REPEATS - REPEATS_TO_BE_RIGHT
        first = judge(self.outputs[rows])
        seen = torch.cat([values.where(values.isfinite(), first), first[None]])
        spread = seen.amax(0) - seen.amin(0)
        # A few repeats may lie close together by chance.
        resolution[rows] = resolution[rows].maximum(2 * spread.maximum(spread.median()))
        return rows[(values > 0).sum(0) >= REPEATS_TO_BE_RIGHT]

    def _margins(self, goal: Goal, outputs: Tensor) -> Tensor:
        answers = self.oracle.read(outputs)
        return goal.margin(answers.scores).masked_fill(~answers.valid, -torch.inf)

    def _confirm_successes(self, rows: Tensor) -> None:
        rows = rows[: self.oracle.left_in_run]
        if len(rows) == 0:
            return
        self._strength[rows] = -torch.inf
        candidates = self._candidate[rows]
        goal, earlier = self.goals[rows], self._candidate_outputs[rows]
        values, margins, outputs = self._confirm(
            candidates, rows, partial(self._margins, goal), focus=goal.focus
        )
        held = (values > 0).sum(0) >= min(self.reserve, REPEATS_TO_FOOL)
        if not self.oracle.varies:
            self.evidence.saw_invalid[rows] |= margins == -torch.inf
            self._compare(earlier, outputs)
            held &= not self.oracle.varies
        self.first_success[rows] = self.first_success[rows].where(held | self.fooled[rows], NONE)
        held = held.nonzero()[:, 0]
        rows, candidates = rows[held], candidates[held]
        self.fooled[rows] = True
        self.outputs[rows], self.adversarial[rows] = outputs[held], candidates
        if self.shrink:
            distance = self.threat.distance(self.images[rows], candidates)
            self._bounds[rows] = self.threat.tightened(distance.double())

    def check_that_answers_repeat(self) -> None:
        """At the end: neither a success nor a failure means much if the model is random."""
        oracle = self.oracle
        if not self._repeated:
            self._repeat_a_miss()
        # A second answer can be the same by luck, if answers are only labels.
        rows, missing = self.fooled.nonzero()[:, 0], REPEATS - self._repeated
        if len(rows) == 0 or missing <= 0 or oracle.varies:
            return
        before, after = (
            oracle.read_whole(outputs[rows]).scores.sort(1).values
            for outputs in (self.clean.outputs, self.outputs)
        )
        if torch.equal(before, after):
            wanted = torch.ones((len(rows), missing), dtype=torch.bool, device=rows.device)
            rows = rows[oracle.grant(rows, wanted).T.nonzero()[:missing, 1]]
            if len(rows):
                self._repeat(self.adversarial[rows], rows, self.outputs[rows])

    def _repeat_a_miss(self) -> None:
        """Ask again about the nearest miss, at the cost of a search that has a query to spare."""
        oracle, pending = self.oracle, self._strength > -torch.inf
        if oracle.varies or oracle.left_in_run <= self.reserve * len(self.active):
            return
        if nearest := self.evidence.nearest():
            spare = (self.evidence.candidates > 0) & (oracle.spent + pending < oracle.budget)
            if len(payer := spare.nonzero()[:1, 0]):
                self._repeat(nearest[0][:1], payer, nearest[1][:1])

    def _repeat(self, images: Tensor, rows: Tensor, earlier: Tensor) -> None:
        self._compare(earlier, self._ask_again(images, rows, self.goals[rows].focus))

    def _compare(self, earlier: Tensor, outputs: Tensor) -> None:
        differs = discrepancy(earlier, outputs, self.unit) > self.oracle.rounding
        self.oracle.note_repeat(differs & self.oracle.read(outputs).valid)

    def _current_assumptions(self) -> tuple[bool, str | None]:
        # With several outputs and no confidence to reach, every reading gives the same verdicts.
        matters = self.oracle.columns == 1 or self.goals.confidence is not None
        return self.oracle.varies, self.oracle.output_kind if matters else None
