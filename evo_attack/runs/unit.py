"""One work unit: a slice of the images, from the clean queries to checked results."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from deap.base import Toolbox
from deap.tools import Logbook
from torch import Generator, Tensor

from evo_attack.classes import require_known
from evo_attack.condensing import FEW_CLASSES
from evo_attack.errors import ModelError, QueriesExhausted
from evo_attack.evolve.loop import evolve, release
from evo_attack.evolve.referee import Referee
from evo_attack.evolve.repeats import REPEATS_TO_BE_RIGHT, majority
from evo_attack.evolve.search import Search
from evo_attack.goals import Goal
from evo_attack.methods import Method
from evo_attack.methods.threats import l2_distance
from evo_attack.oracle import Oracle
from evo_attack.results import NONE, Detail, Rows, Status
from evo_attack.runs import verdicts
from evo_attack.runs.probes import MOST_PROBES, Probes
from evo_attack.runs.searches import StartSearch
from evo_attack.runs.targets import Targets
from evo_attack.settings import AttackSettings, EngineSettings


@dataclass(frozen=True)
class Plan:
    """What all units of a run share."""

    method: Method
    start_search: StartSearch
    settings: AttackSettings
    engine: EngineSettings
    targets: Targets
    unit_size: int
    group_size: int
    customise: Callable[[Toolbox], None] | None = None


@dataclass(frozen=True)
class Finished:
    """Up to `group_size` searches, with their uint8 images on the CPU."""

    rows: Rows
    originals: Tensor
    adversarial: Tensor
    history: Logbook
    nearest: Probes | None
    successes: Probes
    failure: ModelError | None = None


class Unit:
    """Asks about its clean images on creation, so that the run can look before the budget goes."""

    def __init__(
        self, plan: Plan, oracle: Oracle, start: int, images: Tensor, labels: Tensor | None
    ) -> None:
        self.plan, self.oracle, self.start = plan, oracle, start
        self.images = images.to(oracle.device)
        self.given_labels = None if labels is None else labels.to(oracle.device)
        oracle.open(len(images), plan.settings.budget)
        self.clean = self._ask_clean()
        self.asked = oracle.spent > 0

    @property
    def predicted(self) -> Tensor:
        return self.oracle.read(self.clean).predicted

    @property
    def labels(self) -> Tensor:
        return self.predicted if self.given_labels is None else self.given_labels

    def attack(self, generator: Generator, report: Callable[[Referee], None]) -> Iterator[Finished]:
        """`target="all"` makes many searches of each image; they run `group_size` at a time."""
        images, targets = self.plan.targets.searches(
            self.start, self.labels, self.oracle.classes, generator
        )
        first_of_image = images != images.roll(1)
        first_of_image[0] = True
        for part in torch.arange(len(images), device=images.device).split(self.plan.group_size):
            yield _Searches(self, images[part], targets[part], first_of_image[part]).run(
                generator, report
            )

    def _ask_clean(self) -> Tensor:
        """(images, columns) outputs, NaN for the images that `max_queries` leaves out."""
        oracle, parts = self.oracle, []
        rows = torch.arange(len(self.images), device=oracle.device)[: oracle.left_in_run]
        with suppress(QueriesExhausted):
            if len(rows) and (oracle.columns is None or oracle.columns > FEW_CLASSES):
                # One whole answer tells what the numbers are, and is enough to refuse bad labels.
                parts.append(oracle.outputs(self.images[:1], rows[:1]))
                rows = rows[1:]
            if oracle.columns is not None:
                require_known(self.given_labels, oracle.classes, "The labels")
                require_known(self.plan.targets.per_image, oracle.classes, "The targets")
            if len(rows):
                focus = self.plan.targets.known(self.start, rows)
                parts.append(oracle.outputs(self.images[rows], rows, focus=focus))
        missing = len(self.images) - sum(map(len, parts))
        shape = (missing, oracle.columns or 2)
        return torch.cat([*parts, torch.full(shape, torch.nan, device=oracle.device)])


class _Searches:
    def __init__(self, unit: Unit, images: Tensor, targets: Tensor, first_of_image: Tensor) -> None:
        self.unit, self.plan, self.oracle = unit, unit.plan, unit.oracle
        self.images, self.targets = images, targets
        self.originals, self.clean = unit.images[images], unit.clean[images]
        self.kind: type[Search] = Search  # type: ignore[type-abstract]
        self.unsteady = torch.zeros_like(first_of_image)
        self.oracle.open(len(images), self.plan.settings.budget)
        self.oracle.spent += first_of_image & unit.asked[images]
        # Every search has a clean query of its own, so that its count stands alone.
        repeats = (~first_of_image).nonzero()[: self.oracle.left_in_run, 0]
        if len(repeats):
            with suppress(QueriesExhausted):
                self.oracle.outputs(self.originals[repeats], repeats, focus=targets[repeats])

    def run(self, generator: Generator, report: Callable[[Referee], None]) -> Finished:
        history = Logbook()
        while True:
            referee = self._referee()
            if referee.running:
                search = self.plan.start_search(self.plan.method, referee, generator)
                toolbox, self.kind = search.toolbox, type(search)
                if self.plan.customise:
                    self.plan.customise(toolbox)
                try:
                    with suppress(QueriesExhausted):
                        evolve(toolbox, referee, report, history)
                        if not referee.stale:
                            referee.check_that_answers_repeat()
                except ModelError as error:
                    return replace(self._finish(referee, history, Detail.FAILED), failure=error)
                finally:
                    release(toolbox)
            # At most twice: answers found to vary, and outputs found not to be probabilities.
            if not referee.stale:
                return self._finish(referee, history)

    def _referee(self) -> Referee:
        oracle, labels = self.oracle, self.unit.labels[self.images]
        right = (self.unit.predicted[self.images] == labels) & (labels != NONE)
        active = (right & (self.targets != labels)).nonzero()[:, 0]
        noise = torch.zeros_like(self.clean[:, 0])
        if oracle.varies and len(active):
            with suppress(QueriesExhausted):
                stays = Goal(labels[active], targeted=True)
                steady, unsteady, _, spread = majority(
                    oracle,
                    self.originals[active],
                    active,
                    stays,
                    self.clean[active],
                    REPEATS_TO_BE_RIGHT,
                )
                self.unsteady[active] = unsteady
                # A few repeats may lie close together by chance.
                noise[active] = 2 * spread.maximum(spread.median())
                active = active[steady]
        targeted = self.plan.targets.targeted
        classes = (self.targets if targeted else labels).clamp(min=0)
        goal = Goal(classes, targeted, self.plan.settings.confidence)
        return Referee(oracle, self.plan.method, self.originals, goal, self.clean, active, noise)

    def _finish(self, referee: Referee, history: Logbook, cut: Detail = Detail.CUT_OFF) -> Finished:
        oracle, method = self.oracle, self.plan.method
        distance = method.distance(self.originals, referee.adversarial)
        outside = referee.fooled & (distance > method.bound)
        fooled = referee.fooled & ~outside
        clean = oracle.reading.read(self.clean)
        final = oracle.reading.read(referee.outputs.where(fooled[:, None], self.clean))
        labels = self.unit.labels[self.images]
        error, wrong = Status.ERROR, Status.ALREADY_WRONG
        status, detail = verdicts.decide([
            (fooled, Status.FOOLED, Detail.NOTHING),
            (~self.unit.asked[self.images], error, Detail.CUT_OFF),
            (~clean.valid, error, Detail.INVALID),
            (clean.predicted != labels, wrong, Detail.NOTHING),
            (self.unsteady, wrong, Detail.UNSTEADY),
            (self.targets == labels, wrong, Detail.IS_TARGET),
            (outside, error, Detail.OUT_OF_BOUND),
            *verdicts.of_failures(referee, self.kind, cut),
        ])  # fmt: skip
        unknown = torch.nan if not oracle.graded and clean.are_labels and final.are_labels else 0
        adversarial = referee.adversarial.where(fooled[:, None, None, None], self.originals)
        distortion = l2_distance(self.originals, adversarial) / adversarial[0].numel() ** 0.5
        rows = Rows(
            index=(self.unit.start + self.images).cpu(),
            labels=labels.cpu(),
            targets=self.targets.cpu(),
            correct=(clean.valid & (clean.predicted == labels) & ~self.unsteady).cpu(),
            status=status,
            detail=detail,
            queries=oracle.spent.cpu(),
            first_success=referee.first_success.where(fooled, NONE).cpu(),
            clean_predicted=clean.predicted.cpu(),
            clean_confidence=clean.confidence.float().cpu() + unknown,
            predicted=final.predicted.cpu(),
            confidence=final.confidence.float().cpu() + unknown,
            distance=(distance * fooled).float().cpu(),
            distortion=distortion.float().cpu(),
        )
        nearest, some = referee.evidence.nearest(), fooled.nonzero()[:MOST_PROBES, 0]
        return Finished(
            rows, self.originals.cpu(), adversarial.cpu(), history,
            nearest and Probes.of(*nearest), Probes.of(adversarial[some], final.outputs[some]),
        )  # fmt: skip
