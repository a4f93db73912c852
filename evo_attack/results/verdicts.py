"""The one place that says what a search's end means. No method has a say in it."""

from dataclasses import replace

import torch
from torch import Tensor

from evo_attack.data.classes import NONE
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.evaluator import REPEATS
from evo_attack.evolve.search import Search
from evo_attack.methods.base import Method
from evo_attack.methods.with_gradients import FGSM, LBFGS, PGD
from evo_attack.results.attack import Detail, Rows, Status

LEAST_INFORMATIVE = 8
"""Answers, below which a search by queries has not begun."""
DOUBLINGS_AHEAD = 2
"""A search by labels is not over if, at its pace, doubling the budget so often would be enough."""
EARLY_PACE = 120
"""A short search may stall by chance, so its pace is taken as at least 1 + this / budget.

At 60, a linear model was called robust on 4% of the images that four fifths of the bound fool.
"""

Rule = tuple[Tensor, Status, Detail]


def of_failures(evaluator: AttackEvaluator, kind: type[Search], cut: Detail) -> list[Rule]:
    """For the searches that fooled nothing. Only what passes every doubt counts as robust."""
    oracle, facts, exhausted = evaluator.oracle, evaluator.evidence, evaluator.exhausted
    gradients = evaluator.gradients
    facts.tally()
    every = torch.ones_like(exhausted)
    budget_left = oracle.budget - oracle.spent > evaluator.reserve
    searched = facts.candidates > 0
    if gradients:
        not_begun, blind = facts.last_in <= facts.informed_in, ~every
    else:
        too_few = facts.candidates < LEAST_INFORMATIVE
        not_begun = too_few | (facts.last_in <= facts.informed_in)
        least = kind.informative_share * ~(evaluator.set_aside | kind.learns_from_labels)
        blind = ~too_few & (facts.informative < (least * facts.candidates).clamp(LEAST_INFORMATIVE))
    # The repeats that a random model calls for may leave the search little of its budget.
    starved = oracle.varies & (2 * facts.candidates < oracle.budget)
    lost, pace = facts.excess.isinf(), facts.excess_halfway / facts.excess
    closing_in = facts.excess < pace.clamp(min=1 + EARLY_PACE / oracle.budget) ** DOUBLINGS_AHEAD
    error, doubt, robust = Status.ERROR, Status.INCONCLUSIVE, Status.BUDGET_SPENT
    return [
        (facts.saw_invalid, error, Detail.INVALID),
        (budget_left & ~exhausted, error, cut),
        (searched & ~facts.saw_gradient & gradients, error, Detail.NO_GRADIENT),
        (evaluator.crowded(), doubt, Detail.COMPRESSED),
        (facts.fooled_once, doubt, Detail.UNCONFIRMED),
        (searched & ~facts.tried_within, doubt, Detail.BEYOND_BOUND),
        (facts.tied, doubt, Detail.TIED),
        (lost & evaluator.goals.targeted, doubt, Detail.NO_START),
        (exhausted & kind.is_exhaustive & (not oracle.varies), robust, Detail.EXHAUSTED),
        (searched & (not kind.learns), doubt, Detail.RANDOM),
        (blind & (facts.informative == 0), doubt, Detail.FLAT),
        (blind, doubt, Detail.BLIND),
        (not_begun, doubt, Detail.NOT_BEGUN),
        (lost, doubt, Detail.NO_START),
        (facts.cut_short | (~exhausted & (kind.has_an_end | starved)), doubt, Detail.CUT_SHORT),
        (closing_in, doubt, Detail.CLOSING_IN),
        (~facts.headway, doubt, Detail.NO_HEADWAY),
        (exhausted, robust, Detail.FINISHED),
        (every, robust, Detail.NOTHING),
    ]


def decide(rules: list[Rule]) -> tuple[list[Status], list[str]]:
    """Each row's status and detail, from the first rule that holds for it."""
    chosen = first_that_holds([holds for holds, _, _ in rules])
    return [rules[place][1] for place in chosen], [rules[place][2].value for place in chosen]


def first_that_holds(conditions: list[Tensor]) -> list[int]:
    return torch.stack(conditions).byte().argmax(0).tolist()


def distrusting(rows: Rows, doubts: list[tuple[Tensor, Detail]]) -> Rows:
    """The rows, with each robust one that a doubt applies to made inconclusive."""
    status, detail = list(rows.status), list(rows.detail)
    robust = rows.has_status(Status.BUDGET_SPENT)
    for applies, reason in reversed(doubts):
        for place in (applies & robust).nonzero()[:, 0].tolist():
            status[place], detail[place] = Status.INCONCLUSIVE, reason.value
    return replace(rows, status=status, detail=detail)


def of_format_1(rows: Rows, method: Method, budget: int, varies: bool) -> Rows:
    """Format 1 kept no evidence, so its verdicts are doubted as far as its columns allow."""
    rows = replace(rows, first_success=rows.queries.where(rows.success, NONE))
    every, query_only = torch.ones_like(rows.correct), not method.needs_gradients
    short = ~rows.has_detail(Detail.FINISHED) & isinstance(method, FGSM | PGD | LBFGS)
    short |= (rows.queries + LEAST_INFORMATIVE + 2 >= budget) & isinstance(method, LBFGS)
    # Its one-pixel search tried only the corners of the colour cube.
    detail = ["" if detail == Detail.EXHAUSTED else detail for detail in rows.detail]
    return distrusting(replace(rows, detail=detail), [
        (every & (getattr(method, "search", None) == "random"), Detail.RANDOM),
        (rows.has_detail(Detail.FLAT), Detail.FLAT),
        (rows.queries <= (LEAST_INFORMATIVE if query_only else 1), Detail.NOT_BEGUN),
        (short | (varies and budget < 4 * REPEATS), Detail.CUT_SHORT),
    ])  # fmt: skip
