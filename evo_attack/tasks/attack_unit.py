"""An attack's work unit: a slice of the images, from the clean queries to checked results."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from deap.tools import Logbook
from torch import Generator, Tensor

from evo_attack.criteria import Criterion, Goal
from evo_attack.data.classes import NONE, require_known
from evo_attack.data.image_format import shape_of
from evo_attack.data.jpeg import decoded
from evo_attack.data.targets import Targets
from evo_attack.errors import InputError, ModelError, QueriesExhausted, Unsupported
from evo_attack.evolve.attack_evaluator import AttackEvaluator, goals_for
from evo_attack.evolve.search import Search, evolve
from evo_attack.evolve.toolbox import Customise
from evo_attack.executors.jobs import JobContext
from evo_attack.methods.base import Method
from evo_attack.oracle.condensing import FEW_CLASSES
from evo_attack.oracle.counting import Oracle
from evo_attack.oracle.statistics import LEARNING, QueryStats
from evo_attack.oracle.surrogates import Surrogates, open_surrogates
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results import notes, verdicts
from evo_attack.results.attack import Detail, Rows, Status
from evo_attack.settings import AttackSettings, EngineSettings
from evo_attack.storage.attack_store import Accuracy, FinishedUnit
from evo_attack.storage.probes import MOST_PROBES, NEAREST, SUCCESSES, Probes
from evo_attack.storage.top_up import can_gain
from evo_attack.tasks.starts import StartFinder, UnitStarts
from evo_attack.threats import l2_distance


def _on_host(columns: dict[str, Tensor]) -> dict[str, Tensor]:
    """With one wait for each type."""
    fetched: dict[str, Tensor] = {}
    for dtype in {column.dtype for column in columns.values()}:
        alike = {name: column for name, column in columns.items() if column.dtype == dtype}
        fetched |= zip(alike, torch.stack(list(alike.values())).cpu(), strict=True)
    return fetched


@dataclass(frozen=True, repr=False)
class Unit:
    """All that goes to where the unit runs.

    Attributes:
        group_size: `target="all"` makes many searches of each image; so many run at a time.
        max_queries: The unit's share of the run's.
        places: The images' in the run. `index` has their places among those given.
        stops: In a top-up, for each search: the queries after which it has nothing to add.
        earlier: With `accuracy`, what the units before have shown about the model.
    """

    method: Method
    make_search: Callable[[AttackEvaluator], Search]
    criterion: Criterion
    customise: Customise | None
    settings: AttackSettings
    max_queries: int | None
    engine: EngineSettings
    targets: Targets
    group_size: int
    highest_label: Tensor | None
    number: int
    places: Tensor
    images: Tensor
    labels: Tensor | None
    index: Tensor
    masks: Tensor | None
    starts: UnitStarts
    earlier: QueryStats
    accuracy: Accuracy
    stops: Tensor | None

    def __call__(self, context: JobContext) -> FinishedUnit:
        session, shape = context.session, shape_of(self.images)
        passes = self.settings.surrogate_passes or 0
        with (
            private_global_generators(derived_seed(self.settings.seed, self.number, 1)),
            # Afresh for each unit, so that a resumed run does the same arithmetic.
            open_surrogates(context.surrogates, session, shape, passes) as surrogates,
        ):
            return _Searches(self, context, surrogates).run()


class _Searches:
    """A unit under way. It asks about the clean images first, to look before the budget goes."""

    def __init__(self, unit: Unit, context: JobContext, surrogates: Surrogates) -> None:
        self.unit, self.context, settings = unit, context, unit.settings
        self.surrogates = surrogates
        oracle = self.oracle = Oracle(
            context.session,
            shape_of(unit.images),
            unit.engine,
            access=settings.access,
            max_queries=unit.max_queries,
            recorder=context.recorder,
            earlier=unit.earlier.without_counts(),
            reads_classes=unit.criterion.reads_classes,
            classes_needed=unit.criterion.classes_needed,
        )
        self.first_kind = oracle.output_kind
        self.generator = Generator(oracle.device).manual_seed(
            derived_seed(settings.seed, unit.number)
        )
        self.images = unit.images.to(oracle.device)
        self.given_labels = None if unit.labels is None else unit.labels.to(oracle.device)
        oracle.open(len(self.images), settings.budget)
        self.clean = self._ask_clean()
        self.asked = oracle.spent > 0
        if oracle.columns and oracle.reads_classes:
            require_known(unit.highest_label, oracle.classes, "The labels")
            for classes in (unit.labels, unit.targets.per_image):
                context.session.require_told_apart(classes)
        self.files, self.unlisted = list[bytes | None](), dict[int, str]()
        self.history, self.parts = Logbook(), list[Rows]()
        self.adversarial, self.probes = list[Tensor](), dict[str, Probes]()
        self.failure: ModelError | None = None
        self.finder = StartFinder(unit.starts, oracle, self.images, self.predicted)

    @property
    def predicted(self) -> Tensor:
        return self.oracle.read(self.clean).predicted

    @property
    def labels(self) -> Tensor:
        return self.predicted if self.given_labels is None else self.given_labels

    def run(self) -> FinishedUnit:
        unit, oracle, accuracy = self.unit, self.oracle, self._accuracy()
        classes = self.context.session.model.classes.other or oracle.classes
        images, targets = unit.targets.searches(self.labels, classes, self.generator)
        first_of_image = images != images.roll(1)
        first_of_image[0] = True
        self.searches = len(images)
        stops = unit.stops if unit.stops is not None and len(unit.stops) == len(images) else None
        for part in torch.arange(len(images), device=images.device).split(unit.group_size):
            self.stops = None if stops is None else stops.to(images.device)[part]
            self._search(images[part], targets[part], first_of_image[part])
            if self.failure:
                break
        if self.failure or any(
            can_gain(part, unit.method, unit.settings).any() for part in self.parts
        ):
            self.context.recorder.flush()
        if (
            unit.criterion.reads_kind
            and unit.earlier.columns == 1
            and oracle.output_kind != self.first_kind
        ):
            raise InputError(
                "The model's one output looked like a probability, and then left [0, 1]. "
                "Say that it is a logit: outputs='logits' or --outputs logits."
            )
        return FinishedUnit.joined(
            self.parts,
            adversarial=torch.cat(self.adversarial),
            files=self.files,
            unlisted=self.unlisted,
            history=self.history,
            probes=self.probes,
            stats=oracle.stats().then(self.surrogates.stats()),
            accuracy=accuracy,
            failure=self.failure,
        )

    def _ask_clean(self) -> Tensor:
        """(images, columns) outputs, NaN for the images that `max_queries` leaves out."""
        oracle, targets, parts = self.oracle, self.unit.targets, []
        rows = torch.arange(len(self.images), device=oracle.device)[: oracle.left_in_run]
        with suppress(QueriesExhausted):
            if len(rows) and (oracle.columns is None or oracle.columns > FEW_CLASSES):
                # One whole answer tells what the numbers are, and is enough to refuse bad labels.
                parts.append(oracle.outputs(self.images[:1], rows[:1]))
                rows = rows[1:]
            if oracle.columns is not None and oracle.reads_classes:
                require_known(self.given_labels, oracle.classes, "The labels")
                require_known(targets.per_image, oracle.classes, "The targets")
            if len(rows):
                focus = targets.known(rows)
                parts.append(oracle.outputs(self.images[rows], rows, focus=focus))
        shape = (len(self.images) - sum(map(len, parts)), oracle.columns or 2)
        return torch.cat([*parts, torch.full(shape, torch.nan, device=oracle.device)])

    def _accuracy(self) -> Accuracy:
        before = self.unit.accuracy
        if self.given_labels is None or before.warning or not self.oracle.reads_classes:
            return before
        correct = before.correct + int((self.predicted == self.given_labels).sum())
        answered = before.answered + int((self.predicted != NONE).sum())
        if warning := notes.near_chance(correct, answered, self.oracle.classes):
            self.context.warn(warning)
        return Accuracy(correct, answered, warning)

    def _search(self, images: Tensor, targets: Tensor, first_of_image: Tensor) -> None:
        """One group of searches, each of one of the unit's `images`."""
        unit, oracle, history = self.unit, self.oracle, Logbook()
        oracle.open(len(images), unit.settings.budget, first_of_image & self.asked[images])
        # Every search has a clean query of its own, so that its count stands alone.
        if len(repeats := (~first_of_image).nonzero()[: oracle.left_in_run, 0]):
            with suppress(QueriesExhausted):
                oracle.outputs(self.images[images[repeats]], repeats, focus=targets[repeats])
        if self.parts:
            self._reseed(stage=0)
        kind: type[Search] = Search  # type: ignore[type-abstract]
        # At most three times: answers may prove to vary, and outputs not to be probabilities.
        while True:
            evaluator = self._evaluator(images, targets)
            if evaluator.running:
                kind = self._evolve(evaluator, history)
            if self.failure or not evaluator.stale:
                break
        self.history += history
        self._finish(evaluator, kind, images, targets)

    def _reseed(self, stage: int) -> None:
        """So that a search takes the same path however long those before it ran."""
        path = self.unit.settings.seed, self.unit.number, 4, len(self.parts), stage
        self.generator.manual_seed(derived_seed(*path))

    def _evaluator(self, images: Tensor, targets: Tensor) -> AttackEvaluator:
        unit, labels, clean = self.unit, self.labels[images], self.clean[images]
        answers, places = self.oracle.read(clean), images.cpu()
        goals = goals_for(
            self.oracle, unit.criterion, answers, labels, confidence=unit.settings.confidence,
            targets=targets.clamp(min=0), index=unit.index[places].to(images.device),
        )  # fmt: skip
        self.right = goals.is_right(answers)
        self.is_target = (targets == labels) & (targets != NONE)
        masks = None if unit.masks is None else unit.masks[places].to(images.device)
        return AttackEvaluator(
            self.oracle, self.generator, self.images[images], masks, goals, clean,
            (self.right & ~self.is_target).nonzero()[:, 0],
            threat=unit.method.threat, shrink=unit.method.shrink,
            gradients=unit.method.needs_gradients, find_starts=partial(self._starts, images),
            surrogates=self.surrogates, stops=self.stops,
        )  # fmt: skip

    def _starts(self, images: Tensor, rows: Tensor, goal: Goal, needed: bool) -> Tensor:
        originals = self.images[images[rows]]
        starts = self.finder.find(originals, goal, images[rows])
        missing = (starts == originals).flatten(1).all(1)
        if goal.targeted and missing.any() and self.oracle.left_in_run > 0:
            message = (
                f"The model's answers hide the way to a target, and {int(missing.sum()):,} "
                "search(es) have no image of their target class to start from. Give some images "
                "that the model puts in that class (starts= or --starts)."
            )
            if needed and missing.all() and self.unit.number == 0 and not self.parts:
                raise Unsupported(message)
            self.context.warn(message)
        return starts

    def _evolve(self, evaluator: AttackEvaluator, history: Logbook) -> type[Search]:
        """The kind of the first search. Labels may then serve where its scores said nothing."""
        kind: type[Search] = Search  # type: ignore[type-abstract]
        try:
            with suppress(QueriesExhausted), torch.inference_mode(self._needs_no_autograd):
                kind = type(search := self._made_search(evaluator))
                self._run(search, self.unit.customise, history)
                if not evaluator.stale and evaluator.take_up_blind_searches():
                    self._reseed(stage=1)
                    # The user's operators were chosen for the first search.
                    self._run(self._made_search(evaluator), None, history)
                if not evaluator.stale:
                    evaluator.check_that_answers_repeat()
        except ModelError as error:
            self.failure = error
        return kind

    @property
    def _needs_no_autograd(self) -> bool:
        """Then small operations are a fifth quicker.

        Other people's code may need it, as do devices that are built on tensor subclasses.
        """
        unit, is_native = self.unit, self.oracle.device.type in ("cpu", "cuda")
        ours = unit.method.built_in and unit.criterion.built_in and not unit.customise
        return ours and is_native and not (unit.method.needs_gradients or self.surrogates)

    def _made_search(self, evaluator: AttackEvaluator) -> Search:
        search = self.unit.make_search(evaluator)
        if not isinstance(search, Search):
            raise InputError(f"make_search must return a Search, not {search!r:.80}.")
        # A search by labels closes in from outside, and a built-in one is known to reach the bound.
        own = not type(search).__module__.startswith("evo_attack.")
        if own and not search.learns_from_labels:
            evaluator.watch_bound()
        if search.falls_back_on_labels and not evaluator.labels_only:
            evaluator.set_aside_blind_searches(search.informative_share)
        return search

    def _run(self, search: Search, customise: Customise | None, history: Logbook) -> None:
        evaluator = search.evaluator

        def report() -> None:
            if self.context.report:
                ahead = evaluator.queries_ahead / self.oracle.budget
                done = sum(map(len, self.parts)) + len(evaluator.images) - ahead
                with torch.inference_mode(False):
                    self.context.report(done / self.searches, history[-1]["fooled"])

        evolve(search, search.make_toolbox(customise), report, history)

    def _finish(
        self, evaluator: AttackEvaluator, kind: type[Search], images: Tensor, targets: Tensor
    ) -> None:
        oracle, originals, labels = self.oracle, evaluator.images, self.labels[images]
        threat, pair = evaluator.judged_by, (originals, evaluator.adversarial)
        distance = threat.distance(*pair)
        outside = evaluator.fooled & ~threat.contains(*pair, threat.bound, evaluator.masks)
        fooled = evaluator.fooled & ~outside
        clean = oracle.read_whole(self.clean[images])
        final = oracle.read_whole(evaluator.outputs.where(fooled[:, None], clean.outputs))
        error, wrong = Status.ERROR, Status.ALREADY_WRONG
        cut = Detail.FAILED if self.failure else Detail.CUT_OFF
        status, detail = verdicts.decide([
            (fooled, Status.FOOLED, Detail.NOTHING),
            (~self.asked[images], error, Detail.CUT_OFF),
            (~clean.valid | evaluator.undefined, error, Detail.INVALID),
            (~self.right, wrong, Detail.NOTHING),
            (evaluator.unsteady, wrong, Detail.UNSTEADY),
            (self.is_target, wrong, Detail.IS_TARGET),
            (outside, error, Detail.OUT_OF_BOUND),
            *verdicts.of_failures(evaluator, kind, cut),
        ])  # fmt: skip
        unknown = torch.nan if not oracle.graded and clean.are_labels and final.are_labels else 0
        sent = adversarial = evaluator.adversarial.where(fooled[:, None, None, None], originals)
        if oracle.jpeg:
            files = oracle.jpeg.files(sent)
            self.files += [file if won else None for file, won in zip(files, fooled, strict=True)]
            adversarial = decoded(files).to(sent.device).where(fooled[:, None, None, None], sent)
        self._name_unlisted(sent, final.predicted.where(fooled, NONE))
        columns = {
            "index": self.unit.places.to(images.device)[images],
            "labels": labels,
            "targets": targets,
            "correct": self.right & ~evaluator.unsteady,
            "queries": oracle.spent,
            "first_success": evaluator.first_success.where(fooled, NONE),
            "clean_predicted": clean.predicted,
            "clean_confidence": clean.confidence.float() + unknown,
            "predicted": final.predicted,
            "confidence": final.confidence.float() + unknown,
            "distance": (distance * fooled).float(),
            "distortion": (
                l2_distance(originals, adversarial) / originals[0].numel() ** 0.5
            ).float(),
        }
        trail = evaluator.shrinking.trail()
        self.parts.append(Rows(status=status, detail=detail, trail=trail, **_on_host(columns)))
        self.adversarial.append(adversarial.cpu())
        if nearest := evaluator.evidence.nearest():
            self.probes[NEAREST] = Probes.of(*nearest)
        if len(some := fooled.nonzero()[:MOST_PROBES, 0]):
            self.probes[SUCCESSES] = Probes.of(sent[some], final.outputs[some])

    def _name_unlisted(self, images: Tensor, predicted: Tensor) -> None:
        """A success in a class that the list lacks costs one more query, for that class's name."""
        session, first = self.context.session, sum(map(len, self.parts))
        if (other := session.model.classes.other) is None or self.failure:
            return
        rows = (predicted == other).nonzero()[: self.oracle.left_in_run, 0]
        with suppress(QueriesExhausted, ModelError), session.reader.listening() as heard:
            if len(rows):
                self.oracle.aside(images[rows], LEARNING)
            if len(heard) == len(rows):  # a resumed run has only the scores
                for row, answer in zip(rows.tolist(), heard, strict=True):
                    top = answer.leaders[0]
                    self.unlisted[first + row] = top.name or str(top.number)
