"""The checks on a comparison that Carlini et al. (2019) ask for."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from torch import Tensor

from evo_attack.methods.with_gradients import FGSM, PGD
from evo_attack.results.attack import Detail, Result, Status
from evo_attack.results.base import Note
from evo_attack.results.comparison import Trial, WorstCase, worst_cases

# Searches are random, so a few images may go either way.
_LEAST_IMAGES, _LEAST_SHARE = 3, 0.15
_BY_NOTE = {
    "surrogate_is_the_model": "a surrogate has its own weights, so that column is white-box too.",
    "answers_vary": "its answers to the same image vary, so a success needed most of its repeats.",
    "may_resize": "if it resizes images, it is weaker than it seems here. `check` finds its size.",
    "untrained": "it is untrained: its class was given no weights.",
    "near_chance": "its clean accuracy is near chance. Check its class order and preprocessing.",
}


def find_faults(trials: list[Trial]) -> list[Note]:
    cases, findings = worst_cases(trials), []
    for model in dict.fromkeys(trial.model for trial in trials):
        own = [case for case in cases if case.first.model == model]
        found = [
            *_masked_gradients(own),
            *_one_step_wins(own),
            *_bound_does_not_help(own),
            *about_the_model(t.result for c in own for t in c.trials + c.last if t.result),
            *_without_evidence(own),
        ]
        findings += [Note(f"{model}: {finding}", finding.code) for finding in dict.fromkeys(found)]
    if any(trial.was_cut_off for trial in trials):
        findings.append(
            Note(
                "max_queries ran out before every method had its turn. No image counts as robust "
                "under a threat that missed one.",
                "cut_off",
            )
        )
    return findings


def _clearly_more(ahead: Tensor, behind: Tensor, case: WorstCase) -> bool:
    lead = int(ahead.sum()) - int(behind.sum())
    return clearly_many(lead, int(case.results[0].attacked.sum()))


def clearly_many(images: int, attacked: int) -> bool:
    return images >= max(_LEAST_IMAGES, _LEAST_SHARE * attacked)


def _masked_gradients(cases: list[WorstCase]) -> Iterator[Note]:
    beaten, zero = [], False
    for case in cases:
        white, black = case.fooled("gradients"), case.fooled("surrogate", "scores", "labels")
        flat = any(Detail.NO_GRADIENT in result.detail for result in case.results)
        zero |= flat
        if white is not None and black is not None:
            black |= case.where(case.last, Status.FOOLED)
            only_black = int((black & ~white).sum())
            if _clearly_more(black, white, case) or (flat and only_black):
                beaten.append(f"{only_black:,} under {case.first.threat}")
    if beaten:
        yield Note(
            f"black-box beats white-box. Queries alone fooled images that gradients did not "
            f"({', '.join(beaten)}). That points to masked gradients: go by the worst case, "
            "not by the white-box figures.",
            "masked_gradients",
        )
    if zero:
        yield Note(
            "its gradients are zero on some images, so gradient attacks say nothing about them.",
            "no_gradient",
        )


def _one_step_wins(cases: list[WorstCase]) -> Iterator[Note]:
    for case in cases:
        success: dict[type, Tensor] = {}
        for result in case.results:
            # A method that was cut short has not shown what it can do.
            if not result.has_detail(Detail.CUT_SHORT).any():
                kind = type(result.method)
                success[kind] = result.success | success.get(kind, result.success)
        if FGSM in success and PGD in success and _clearly_more(success[FGSM], success[PGD], case):
            yield Note(
                f"one step (FGSM) beats many (PGD) under {case.first.threat}, so "
                "its gradients mislead.",
                "one_step_wins",
            )


def _bound_does_not_help(cases: list[WorstCase]) -> Iterator[Note]:
    ordered = sorted(cases, key=lambda case: (case.first.threat.name, case.first.threat.bound))
    for small, large in pairwise(ordered):
        if small.first.threat.name != large.first.threat.name:
            continue
        for sees in ("gradients", "scores"):
            before, after = small.fooled(sees), large.fooled(sees)
            if before is not None and after is not None and _clearly_more(before, after, small):
                threats = (str(case.first.threat) for case in (small, large))
                yield Note(
                    f"with {sees}, success falls from {' to '.join(threats)}; it should grow "
                    "with the bound.",
                    "bound_does_not_help",
                )


def _without_evidence(cases: list[WorstCase]) -> Iterator[Note]:
    for case in cases:
        places = [at for at, status in enumerate(case.statuses()) if status == Status.INCONCLUSIVE]
        if places and not case.cut_off:
            reasons = dict.fromkeys(
                result.detail[at]
                for result in case.results
                for at in places
                if result.status[at] == Status.INCONCLUSIVE
            )
            yield Note(
                f"under {case.first.threat}, {len(places):,} image(s) are "
                f"inconclusive and do not count as robust: {'; '.join(reasons)}.",
                "inconclusive",
            )


def about_the_model(results: Iterable[Result]) -> Iterator[Note]:
    for result in results:
        if result.fault:
            yield result.fault
        yield from (Note(_BY_NOTE[n.code], n.code) for n in result.notes if n.code in _BY_NOTE)
        for detail in (Detail.INVALID, Detail.CUT_OFF):
            if detail in result.detail:
                yield Note(
                    f"some searches ended in an error ({detail}), and none of them counts as "
                    "robust.",
                    detail.name.lower(),
                )
