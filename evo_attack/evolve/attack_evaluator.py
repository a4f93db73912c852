"""The judge of an attack's searches. No method grades itself."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from evo_attack.criteria import Criterion, Goal, OutOfTopK, WrongClass
from evo_attack.data.classes import NONE
from evo_attack.errors import InputError, QueriesExhausted
from evo_attack.evolve.compression import AfterJpeg
from evo_attack.evolve.evaluator import (
    REPEATS,
    REPEATS_TO_BE_RIGHT,
    REPEATS_TO_FOOL,
    Evaluator,
    require_images,
)
from evo_attack.evolve.evidence import BestAnswers, Evidence
from evo_attack.evolve.shrinking import Shrinking
from evo_attack.evolve.standing import Spending, Standing
from evo_attack.oracle.answers import Answers, unit_of
from evo_attack.oracle.counting import Oracle
from evo_attack.oracle.surrogates import Surrogates
from evo_attack.threats import Threat

JITTER = 2e-6
"""Relative to the scores: what single precision changes by itself, from batch to batch."""

Render = Callable[[Tensor, Tensor], Tensor]
"""Maps a private copy of (N, C, H, W) originals, and one genome for each, to uint8 candidates."""
Measure = Callable[[Goal, Tensor], Tensor]
FindStarts = Callable[[Tensor, Goal, bool], Tensor]
"""Maps some rows, their goal, and whether starts are needed, to an image for each."""
FIRST_BLINDNESS_CHECK = 8


def _those(rows: Tensor, chosen: Tensor, count: int) -> Tensor:
    """`rows[chosen]`, with no wait for the device to say how many they are."""
    return rows[chosen.byte().argsort(descending=True, stable=True)[:count]]


def _write_where(chosen: Tensor, rows: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """`kept[rows[chosen]] = new[chosen]` for each pair, with no wait either."""
    for kept, new in pairs:
        kept[rows] = new.where(chosen.view(-1, *[1] * (new.ndim - 1)), kept[rows])


class AttackEvaluator(Evaluator):
    """Evaluates candidates, confirms successes and retires searches.

    A search reads `originals`, `goal`, `bound` and `mask`, which have a row for each search that is
    still running, and `threat`. It may call `clean_fitness`, `evaluate` and `end_searches`.

    Attributes:
        active: The rows still searching, in the order in which the search holds them.
        images: With `goals` and `masks`, for all the rows.
        judged_by: The threat, measured on the images as the model receives them.
        rendering: The rows of the candidates that `render` is drawing.
        projects: Whether candidates are brought within a bound that has been tightened. A search
            that follows `bound` by itself turns this off.
        fooled: Per row, whether `adversarial` holds a confirmed success.
        margins: Per row, with `shrink`, those of its latest candidate and of its original.
        outputs: Per row, the model's numbers for that success, or else for the original.
        first_success: Per row, the queries up to its first success, confirmation included.
        evidence: What the answers have shown each search.
        exhausted: Per row, whether the search ran out of new candidates.
        unsteady: Per row, whether the model was wrong in most repeats of the original.
        undefined: Per row, whether the criterion has no margin for the original.
        measure: What `evaluate` returns as fitness. A search may choose another.
        set_aside: Per row, whether coarse answers left its search by scores blind.
        some_opening: Whether some search by labels has yet to begin shrinking its change.
        surrogates: The attacker's own models, if any. With them it keeps the `best_answers`.
        queries_ahead: What the budgets still allow the searches that are not over.
        stale: Whether something learned about the model voids these searches.
    """

    def __init__(
        self,
        oracle: Oracle,
        generator: Generator,
        images: Tensor,
        masks: Tensor | None,
        goals: Goal,
        clean_outputs: Tensor,
        active: Tensor,
        *,
        threat: Threat,
        shrink: bool,
        gradients: bool,
        find_starts: FindStarts,
        surrogates: Surrogates,
        stops: Tensor | None = None,
    ) -> None:
        """`stops`: per row, the queries at which a search ends before its budget does."""
        super().__init__(oracle, generator)
        self._stops = stops
        self.threat, self.shrink, self.images, self.goals = threat, shrink, images, goals
        self._after_jpeg = AfterJpeg(threat, oracle.jpeg) if oracle.jpeg else None
        self.judged_by = self._after_jpeg or threat
        self.masks, self.gradients, self.projects = masks, gradients, True
        self.clean, self.unit = oracle.read(clean_outputs), unit_of(clean_outputs)
        self.outputs, self.adversarial = clean_outputs.clone(), images.clone()
        self.measure: Measure = Goal.fitness
        self._assumptions = self._current_assumptions()
        self.reserve = REPEATS if oracle.varies else 1
        self.fooled, self.exhausted, self.unsteady = torch.zeros(
            (3, len(images)), dtype=torch.bool, device=oracle.device
        )
        margin = goals.margin(self.clean.scores)
        resolution = JITTER * (
            self.clean.scores.abs().amax(1) if oracle.reads_classes else margin.abs()
        )
        if oracle.varies and len(active):
            with suppress(QueriesExhausted):
                active = self._steady(active, resolution)
        self.margins = margin.clone(), margin
        self.undefined = margin == -torch.inf
        self.evidence = Evidence(goals.signal(self.clean, margin), resolution)
        self.first_success = torch.full_like(margin, NONE, dtype=torch.int64)
        self.shrinking = Shrinking(threat, margin)
        # The unconfirmed candidate, with its strength and the model's numbers for it.
        self._candidate, self._candidate_outputs = images.clone(), clean_outputs.clone()
        self._strength = torch.full_like(margin, -torch.inf)
        self._unconfirmed, self._watches_bound, self._offspring = False, False, 0
        self.active = self.rendering = active[self._can_go_on()[active]]
        oracle.note_grades(self.clean)
        self.labels_only, self._find_starts = not oracle.graded, find_starts
        self._blind_below, self._next_blindness_check = 0.0, FIRST_BLINDNESS_CHECK
        self.set_aside = torch.zeros_like(self.fooled)
        self._spending = Spending(oracle, self.reserve)
        # The latest standing with the answers by then, or None once a search may have ended.
        self._known: tuple[Standing, int] | None = None
        self.queries_ahead = 0
        self._opening = torch.zeros_like(self.fooled)
        self.some_opening = True
        self._flipped: tuple[Tensor, Tensor] | None = None
        self.surrogates = surrogates
        self.best_answers = BestAnswers(self.clean.scores, margin) if surrogates else None

    @property
    def originals(self) -> Tensor:
        """uint8 (searches, C, H, W)."""
        return self.images[self.active]

    @property
    def goal(self) -> Goal:
        return self.goals[self.active]

    @property
    def bound(self) -> Tensor:
        """(searches,) the threat's, or with `shrink` what the successes so far have left of it."""
        return self.shrinking.bounds[self.active]

    @property
    def mask(self) -> Tensor | None:
        """bool (searches, 1, H, W), true where a pixel may change; None if all may."""
        return self.masks_of(self.active)

    @property
    def least_found(self) -> Tensor:
        """(searches,) with `shrink`, the least distance that has fooled, confirmed or not yet."""
        return self.shrinking.confirmed.minimum(-self._strength)[self.active]

    @property
    def rendering_places(self) -> Tensor:
        """For `render`: the place of each candidate's search among those still running."""
        return torch.searchsorted(self.active, self.rendering)

    def masks_of(self, rows: Tensor) -> Tensor | None:
        return None if self.masks is None else self.masks[rows]

    @property
    def stale(self) -> bool:
        return self._assumptions != self._current_assumptions()

    @property
    def running(self) -> bool:
        return len(self.active) > 0 and not self.stale

    def watch_bound(self) -> None:
        """Measure every candidate, for a search that is not known to try any within the bound."""
        self._watches_bound = True
        self.evidence.tried_within.fill_(False)

    def starts(self, needed: bool = False) -> Tensor:
        """uint8 (searches, C, H, W) images that already fool; the original where there is none.

        Raises:
            Unsupported: If they are `needed` for a target, and the run begins with none.
        """
        return self._find_starts(self.active, self.goal, needed)

    def note_excess(self, excess: Tensor, opening: Tensor) -> None:
        """Of searches by labels: the least change that has fooled, as a multiple of the bound.

        It is infinite where none has. `opening` says which have yet to begin shrinking it.
        """
        facts, rows = self.evidence, self.active
        # It trusts each single answer, and so is misled if they vary.
        facts.excess[rows], facts.cut_short[rows] = excess, opening | self.oracle.varies
        if self.some_opening:
            self._opening[rows], self._known = opening, None
        early = 2 * self.oracle.spent <= self.oracle.budget
        facts.excess_halfway = facts.excess.where(early, facts.excess_halfway)

    def set_aside_blind_searches(self, informative_share: float) -> None:
        """From now on, retire those to which coarse answers show less than this share."""
        coarse = self.oracle.reads_classes and bool(self.clean.coarse.any())
        self._blind_below = informative_share * coarse

    def take_up_blind_searches(self) -> bool:
        """Make those the active ones, to be searched by labels alone. False if there are none."""
        if not self._blind_below:
            return False
        self.set_aside &= self._can_go_on()
        self.active = self.set_aside.nonzero()[:, 0]
        self.labels_only, self._blind_below, self.measure = True, 0, Goal.fitness
        self._spending.reset(self.oracle.budget)
        self._known, self.some_opening = None, True
        return self.running

    def clean_fitness(self) -> Tensor:
        """(searches,) the fitness of the originals."""
        return self.measure(self.goals, self.clean.scores)[self.active].float()

    def evaluate(
        self,
        genes: Tensor,
        render: Render,
        wanted: Tensor | None = None,
        asked: Tensor | None = None,
    ) -> Tensor:
        """The (active, offspring) fitness of (active, offspring, ...) genes.

        It is minus infinity for a child that was not `wanted`, did not fit the budget, or got no
        valid answer. A search that wants no child is over. Each image that is sent is also written
        into `asked`, a uint8 (active, offspring, C, H, W) tensor.
        """
        if genes.ndim < 2 or len(genes) != len(self.active):
            raise InputError(
                f"generate must return (searches, offspring, ...) genes for the {len(self.active)} "
                f"searches still running, not {tuple(genes.shape)}. List in per_search every "
                "attribute that has a row per search."
            )
        if wanted is not None:
            self.end_searches(~wanted.any(1))
        self._offspring += genes.shape[1]
        granted = self.granted(genes.shape[1], wanted)
        if 0 < len(granted) == genes.shape[:2].numel() <= self.oracle.chunk_size:
            rows = self.active.repeat_interleave(genes.shape[1])
            candidates, values = self._ask(rows, genes.flatten(0, 1).clone(), render)
            if asked is not None:
                asked.copy_(candidates.view_as(asked))
            return values.view(genes.shape[:2])
        fitness = torch.full(genes.shape[:2], -torch.inf, device=genes.device)
        for start in range(0, len(granted), self.oracle.chunk_size):
            search, child = granted[start : start + self.oracle.chunk_size].unbind(1)
            candidates, values = self._ask(self.active[search], genes[search, child], render)
            fitness[search, child] = values
            if asked is not None:
                asked[search, child] = candidates
        return fitness

    def _ask(self, rows: Tensor, genes: Tensor, render: Render) -> tuple[Tensor, Tensor]:
        """The candidates, and their fitness."""
        candidates, goal = self.candidates(rows, genes, render), self.goals[rows]
        answers = self.oracle.ask(candidates, rows, focus=goal.focus)
        return candidates, self.consider(candidates, rows, answers, goal)

    def granted(self, offspring: int, wanted: Tensor | None = None) -> Tensor:
        """(children, 2) the search and the place of each wanted child that fits the limits."""
        return self._spending.grant(self.active, offspring, wanted)

    def candidates(self, rows: Tensor, genes: Tensor, render: Render) -> Tensor:
        """One for each row, within its mask, and within any bound that has been tightened."""
        self.rendering = rows
        rendered = render(self.images.index_select(0, rows), genes)
        require_images(rendered, len(rows), self.oracle.shape)
        if self.masks is not None:
            rendered = rendered.where(self.masks[rows], self.images[rows])
        if self.shrinking.tightened and self.projects:
            rendered = self.threat.project(self.images[rows], rendered, self.shrinking.bounds[rows])
        if self._after_jpeg:
            bounds = self.shrinking.bounds[rows]
            rendered = self._after_jpeg.project(self.images[rows], rendered, bounds)
        return rendered

    def crowded(self) -> Tensor:
        """Per row, whether compression leaves too little of the bound to show robustness."""
        jpeg = self._after_jpeg
        return jpeg.crowds(self.images) if jpeg else torch.zeros_like(self.fooled)

    def masked(self, change: Tensor) -> Tensor:
        """For `render`: (N, C, H, W) changes, with 0 wherever the mask would undo them."""
        return change if self.masks is None else change * self.masks[self.rendering]

    def consider(self, candidates: Tensor, rows: Tensor, answers: Answers, goal: Goal) -> Tensor:
        """Take in the answers to candidates, and return their fitness. `goal` is their rows'."""
        margin = goal.margin(answers.scores)
        fools = margin > 0
        if self.shrink:
            self.margins[0].index_copy_(0, rows, margin)
        if self.best_answers:
            self.best_answers.add(rows, answers.scores, margin.where(answers.valid, -torch.inf))
        self.note_answers(rows, answers, goal, margin)
        self.evidence.add_misses(margin.masked_fill(fools, -torch.inf), candidates, answers.outputs)
        if self._watches_bound:
            pair, bounds = (self.images[rows], candidates), self.shrinking.bounds[rows]
            within = self.judged_by.contains(*pair, bounds, self.masks_of(rows))
            self.evidence.tried_within.index_add_(0, rows, within)
        if len(fooling := (fools & answers.valid).nonzero()[:, 0]):
            self._keep_best(candidates, rows, answers, margin, fooling)
            if self.labels_only:
                self._flipped = candidates[fooling[:1]], answers.outputs[fooling[:1]]
        is_margin = self.measure is Goal.margin or (self.measure is Goal.fitness and goal.is_plain)
        fitness = margin if is_margin else self.measure(goal, answers.scores)
        fitness = fitness.float().where(answers.valid, -torch.inf)
        if self.shrink and self.projects:
            return self.shrinking.lifted(rows, fitness)
        return fitness

    def note_answers(self, rows: Tensor, answers: Answers, goal: Goal, margin: Tensor) -> None:
        """As evidence alone, for images that are no candidates."""
        valid = answers.valid if goal.by_top_class else answers.valid & (margin > -torch.inf)
        self.evidence.add_answers(rows, goal.signal(answers, margin), valid)
        if isinstance(goal.criterion, OutOfTopK):
            self.evidence.tied.index_add_(0, rows, (margin == 0) & valid)

    def _keep_best(
        self, candidates: Tensor, rows: Tensor, answers: Answers, margin: Tensor, fooling: Tensor
    ) -> None:
        """Each row's best fooling candidate within the threat, the first of a tie."""
        owners = rows[fooling]
        pair = self.images[owners], candidates[fooling]
        within = self.judged_by.contains(*pair, self.threat.bound, self.masks_of(owners))
        if self.shrink:
            distance = self.judged_by.distance(*pair).float()
            strength, within = -distance, within & (distance < self.shrinking.confirmed[owners])
        elif self.goals.by_top_class:
            strength = answers.log_probabilities[fooling].amax(1)
        else:
            strength = margin[fooling]
        strength = strength.to(self._strength.dtype).where(within, -torch.inf)
        best = self._strength.scatter_reduce(0, owners, strength, "amax")
        first = torch.full_like(self.first_success, len(rows) - 1)
        places = fooling.where(strength == best[owners], len(rows) - 1)
        winners = first.scatter_reduce_(0, owners, places, "amin")[owners]
        # All of a row's candidates write its one winner, so that none need be counted first.
        wins = (best > self._strength)[owners]
        self._unconfirmed, self._strength = True, best
        outputs = self._candidate_outputs, answers.outputs[winners]
        _write_where(wins, owners, (self._candidate, candidates[winners]), outputs)

    def end_searches(self, which: Tensor | bool = True) -> None:
        """For a method that has nothing left to try on these active searches."""
        self.exhausted[self.active], self._known = which, None

    def settle(
        self, render: Callable[..., Tensor], retire: Callable[[Tensor], None]
    ) -> dict[str, float]:
        self.evidence.generation += 1
        rows, oracle = self.active, self.oracle
        midway = max(self._offspring, self.evidence.generation) >= max(16, oracle.budget // 4)
        repeating = midway and not self._repeated
        checking = self._blind_below and self._offspring >= self._next_blindness_check
        quiet = not (self._unconfirmed or repeating or checking) and self._stops is None
        if quiet and self._known and self._spending.fits(searches=1, queries=1):
            return self._line(*self._known)
        if self._unconfirmed:
            self.note_first_successes()
            if self.shrink and not oracle.varies:
                self._tighten(self.shrinking.confirmed.minimum(-self._strength), confirming=1)
        (goes_on, now), answered = self._standing(), oracle.answered
        if now.due:
            self._confirm_successes(_those(rows, self._due()[rows], now.due))
        if repeating and not (self._repeated or oracle.varies):
            # While there is still budget to start again, should the model prove to be random.
            self._repeat_a_miss()
        if checking:
            undecided = ~self._ended() & (self._strength == -torch.inf)
            self.set_aside[rows] = (self._blind() & undecided)[rows]
        if now.due or checking or oracle.answered > answered:
            goes_on, now = self._standing()
        self._unconfirmed = bool(now.unconfirmed)
        self._spending.reset(now.most_spent)
        self.some_opening &= bool(now.opening)
        if now.staying < len(rows):
            staying = _those(torch.arange(len(rows), device=rows.device), goes_on, now.staying)
            self.active = rows[staying]
            retire(staying)
        self._known = now, oracle.answered
        return self._line(*self._known)

    def _line(self, standing: Standing, answered: int) -> dict[str, float]:
        since = self.oracle.answered - answered
        self.queries_ahead, queries = standing.ahead - since, standing.queries + since
        return {"queries": queries, "searching": standing.staying, "fooled": standing.fooled}

    def _ended(self) -> Tensor:
        won = self.shrinking.bounds <= 0 if self.shrink else self.fooled
        return won | self.exhausted | self.set_aside if self._blind_below else won | self.exhausted

    def _standing(self) -> tuple[Tensor, Standing]:
        """With whether each active search goes on."""
        rows, spent = self.active, self.oracle.spent
        goes_on, own = (self._can_go_on() & ~self._ended())[rows], spent[rows]
        counts = {"staying": goes_on.sum(), "most_spent": own.amax()}
        counts["ahead"] = (self.oracle.budget - own).mul_(goes_on).sum()
        if self._blind_below:
            counts["ahead"] += (self.oracle.budget - spent).mul_(self.set_aside).sum()
        counts |= {"queries": spent.sum(), "fooled": self.fooled.sum()}
        if self._unconfirmed:
            counts["due"] = self._due()[rows].sum()
            counts["unconfirmed"] = (self._strength > -torch.inf).sum()
        if self.some_opening:
            counts["opening"] = self._opening[rows].sum()
        return goes_on, Standing.fetched(counts)

    def _blind(self) -> Tensor:
        """Per row. Exact scores that stand still mean a flat model, where labels do no better."""
        facts, early = self.evidence, self._next_blindness_check < 4 * FIRST_BLINDNESS_CHECK
        self._next_blindness_check *= 2
        facts.tally()
        least = 1 if early else self._blind_below * facts.candidates
        return (facts.informative < least) & self.clean.coarse & (not self.oracle.varies)

    def note_first_successes(self) -> None:
        """At the count that confirming them now would give. The search may go on before it does."""
        new = (self._strength > -torch.inf) & (self.first_success == NONE)
        confirming = REPEATS_TO_FOOL if self.oracle.varies else 1
        self.first_success = (self.oracle.spent + confirming).where(new, self.first_success)
        self.evidence.fooled_once |= new

    def _due(self) -> Tensor:
        """Per row, whether its candidate is to be confirmed now."""
        due = self._strength > -torch.inf
        if self.shrink:
            enough = self.shrinking.worth_confirming(-self._strength, self.oracle.varies)
        elif self.goals.confidence is not None:
            enough = self._strength.exp() >= self.goals.confidence
        else:
            return due
        return due & (enough | self.exhausted | ~self._can_go_on())

    def _can_go_on(self) -> Tensor:
        oracle = self.oracle
        most = oracle.budget - self.reserve if oracle.left_in_run > self.reserve else 0
        return oracle.spent < (most if self._stops is None else self._stops.clamp(max=most))

    def _rounds(self, images: int) -> int:
        return self.reserve

    def _steady(self, rows: Tensor, resolution: Tensor) -> Tensor:
        """The rows whose originals are right in most repeats. Their noise raises `resolution`."""
        goal = self.goals[rows]
        goal = Goal(WrongClass(), labels=goal.labels) if goal.targeted else goal
        judge = partial(self._margins, goal, sign=-1)
        values = self._confirm(
            self.images[rows], rows, judge, focus=goal.focus, needed=REPEATS_TO_BE_RIGHT
        ).values
        self.unsteady[rows] = (values <= 0).sum(0) > REPEATS - REPEATS_TO_BE_RIGHT
        first = judge(self.outputs[rows])
        seen = torch.cat([values.where(values.isfinite(), first), first[None]])
        spread = seen.amax(0) - seen.amin(0)
        # A few repeats may lie close together by chance.
        resolution[rows] = resolution[rows].maximum(2 * spread.maximum(spread.median()))
        return rows[(values > 0).sum(0) >= REPEATS_TO_BE_RIGHT]

    def _margins(self, goal: Goal, outputs: Tensor, sign: int = 1) -> Tensor:
        answers = self.oracle.read(outputs)
        return (sign * goal.margin(answers.scores)).masked_fill(~answers.valid, -torch.inf)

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
        self.fooled[rows] |= held
        _write_where(held, rows, (self.outputs, outputs), (self.adversarial, candidates))
        if self.shrink:
            distances = self.judged_by.distance(self.images[rows], candidates).float()
            _write_where(held, rows, (self.shrinking.confirmed, distances))
            if self.oracle.varies:
                self._tighten(self.shrinking.confirmed, confirming=0)

    def _tighten(self, distances: Tensor, confirming: int) -> None:
        """`confirming` is what proving each row's least distance would yet cost."""
        clean = self.measure(self.goals, self.clean.scores).float() if self.projects else None
        self.shrinking.tighten(distances, self.oracle.spent + confirming, clean)

    def check_that_answers_repeat(self) -> None:
        """At the end: neither a success nor a failure means much if the model is random."""
        oracle = self.oracle
        if not self._repeated or not (self.gradients or self.fooled.any()):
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
        self.evidence.tally()
        # Among bare labels, an answer that flipped is the likeliest to have been luck.
        if nearest := self._flipped or self.evidence.nearest():
            spare = (self.evidence.candidates > 0) & (oracle.spent + pending < oracle.budget)
            if len(payer := spare.nonzero()[:1, 0]):
                self._repeat(nearest[0][:1], payer, nearest[1][:1])

    def _repeat(self, images: Tensor, rows: Tensor, earlier: Tensor) -> None:
        self._compare(earlier, self._ask_again(images, rows, self.goals[rows].focus))

    def _compare(self, earlier: Tensor, outputs: Tensor) -> None:
        differs = self.oracle.discrepancy(earlier, outputs, self.unit) > self.oracle.rounding
        self.oracle.note_repeat(differs & self.oracle.read(outputs).valid)

    def _current_assumptions(self) -> tuple[bool, str | None]:
        # With several outputs and no confidence to reach, every reading gives the same verdicts.
        oracle, criterion = self.oracle, self.goals.criterion
        matters = criterion.reads_kind and (
            oracle.columns == 1 or self.goals.confidence is not None or not oracle.reads_classes
        )
        return oracle.varies, oracle.output_kind if matters else None


def goals_for(
    oracle: Oracle, criterion: Criterion, clean: Answers, labels: Tensor, **known: Any
) -> Goal:
    """From the answers to the originals. It raises if the criterion cannot use those."""
    if oracle.columns is None:  # nothing was answered, so there is nothing to judge
        return Goal.of(WrongClass(), clean, labels=torch.zeros_like(labels))
    criterion.check_answers(clean)
    labels = labels.clamp(min=0) if criterion.reads_classes else labels
    return Goal.of(
        criterion,
        clean,
        output_kind=oracle.output_kind,
        shape=oracle.output_shape,
        labels=labels,
        **known,
    )
