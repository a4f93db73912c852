"""One model's outcome on each image under one threat, from any run that attacked it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from evo_attack.results.attack import Result, Status
from evo_attack.results.audit import Audit
from evo_attack.results.comparison import Trial, WorstCase, worst_cases

CLEAN = "no attack"


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Each tensor has a row per judged image.

    Attributes:
        undecided: Where it is neither robust nor known not to be.
        effort: The queries that an image could get, and `attackers` what they were spent on.
        falls_at: For a curve: the queries or the distance at which it was fooled. 0 if the model
            is wrong to begin with, and infinite if it never fell.
        axis: "queries", or the kind of threat whose distances those are. Empty for no curve.
    """

    threat: str
    robust: Tensor
    undecided: Tensor
    effort: float = 0
    attackers: frozenset[str] = frozenset()
    falls_at: Tensor | None = None
    axis: str = ""


@dataclass(frozen=True, eq=False)
class Judged:
    """A model's outcomes by threat. `run` is one of its attacks, which had all the images."""

    model: str
    run: Result
    outcomes: dict[str, Outcomes]
    audit: Audit | None = None

    @classmethod
    def of(
        cls, model: str, run: Result, outcomes: list[Outcomes], audit: Audit | None = None
    ) -> Judged:
        correct = on_any_row(run, run.attacked)
        clean = Outcomes(CLEAN, correct, torch.zeros_like(correct))
        return cls(model, run, {own.threat: own for own in (clean, *outcomes)}, audit)


def on_any_row(result: Result, rows: Tensor) -> Tensor:
    """Per judged image. With all targets it has several rows."""
    return torch.isin(result.index[result.judged].unique(), result.index[rows & result.judged])


def _least_of_rows(result: Result, values: Tensor) -> Tensor:
    images = result.index[result.judged].unique()
    values = values.double().where(result.success, torch.inf).where(result.attacked, 0)
    places = torch.searchsorted(images, result.index[result.judged])
    least = torch.full_like(images, torch.inf, dtype=torch.float64)
    return least.scatter_reduce_(0, places, values[result.judged], "amin")


def _attacker(result: Result) -> str:
    method, settings = result.method.describe(), result.settings
    parts = [method["name"], method.get("search"), settings["access"]]
    return " ".join([*filter(None, parts), *["with a surrogate"] * bool(settings.get("surrogate"))])


def of_attacks(model: str, results: Sequence[Result]) -> Judged:
    """Of one attack with one seed or several. An image is robust only if it is in all of them."""

    def in_any(status: Status) -> Tensor:
        return torch.stack([on_any_row(own, own.has_status(status)) for own in results]).any(0)

    first, beaten = results[0], in_any(Status.FOOLED) | in_any(Status.ALREADY_WRONG)
    undecided = (in_any(Status.INCONCLUSIVE) | in_any(Status.ERROR)) & ~beaten
    threat, shrinks = first.method.threat, getattr(first.method, "shrink", False)
    falls = [_least_of_rows(own, own.distance if shrinks else own.first_success) for own in results]
    outcomes = Outcomes(
        str(threat), ~beaten & ~undecided, undecided,
        first.settings["budget"] * len(results), frozenset([_attacker(first)]),
        torch.stack(falls).amin(0), threat.name if shrinks else "queries",
    )  # fmt: skip
    return Judged.of(model, first, [outcomes])


def of_trials(trials: list[Trial]) -> list[Judged]:
    by_model: dict[str, list[WorstCase]] = {}
    for case in worst_cases(trials):
        by_model.setdefault(case.first.model, []).append(case)
    return [
        Judged.of(model, cases[0].results[0], list(map(_of_case, cases)))
        for model, cases in by_model.items()
    ]


def _of_case(case: WorstCase) -> Outcomes:
    first, threat = case.results[0], case.first.threat
    robust, undecided = (own[first.judged] for own in _split(case.statuses()))
    asking = [trial.result for trial in case.trials if trial.result and trial.sees != "gradients"]
    falls = [_least_of_rows(own, own.first_success) for own in asking or case.results]
    return Outcomes(
        str(threat), robust, undecided, first.settings["budget"],
        frozenset(map(_attacker, case.results)), torch.stack(falls).amin(0), "queries",
    )  # fmt: skip


def of_audit(audit: Audit) -> Judged:
    outcomes = []
    for threat in audit.threats:
        robust, undecided = _split(audit.statuses(threat))
        by_least = _of_audit(audit, threat.name, threat.bound, str(threat))
        outcomes.append(replace(by_least, robust=robust, undecided=undecided))
    return Judged.of(audit.model, audit.changes.first, outcomes, audit)


def at_median_changes(before: Audit, after: Audit) -> list[tuple[Outcomes, Outcomes]]:
    """Just under the earlier model's median, where a change shows even if no usual bound does."""
    pairs = []
    for line in before.summary()["least_changes"]:
        family, median = line["family"], line["median"]
        if median is None or family not in after.least:
            continue
        bound = median - 1 if before.changes.ceilings[family].whole else float(f"{median:.2g}")
        name = {"linf": "L-infinity {:g}/255", "l2": "L2 {:g}", "patch": "a {0:g}x{0:g} patch"}
        threat = name.get(family, "{:g} pixel" + "s" * (bound != 1)).format(bound)
        if bound and threat not in map(str, before.threats):
            pairs.append(
                (_of_audit(before, family, bound, threat), _of_audit(after, family, bound, threat))
            )
    return pairs


def _of_audit(audit: Audit, family: str, bound: float, threat: str) -> Outcomes:
    least = audit.least[family].where(audit.changes.attacked, 0)
    helped = {trial.sees for trial in audit.trials if trial.result} & {"gradients", "surrogate"}
    # Whoever has the gradients needs no surrogate.
    helped |= {"surrogate"} if "gradients" in helped else set()
    return Outcomes(
        threat, least > bound, torch.zeros_like(audit.changes.attacked),
        audit.allowance / len(least), frozenset(helped), least, family,
    )  # fmt: skip


def _split(statuses: list[Status]) -> tuple[Tensor, Tensor]:
    robust = [status == Status.BUDGET_SPENT for status in statuses]
    undecided = [status in (Status.INCONCLUSIVE, Status.ERROR) for status in statuses]
    return torch.tensor(robust, device="cpu"), torch.tensor(undecided, device="cpu")
