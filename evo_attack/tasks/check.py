"""A few queries that show whether a model is set up right, and the likely cause if it is not."""

import math
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from evo_attack.data.classes import NONE, Classes
from evo_attack.data.image_format import Shape, shape_of, shape_text
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, ModelError, QueriesExhausted
from evo_attack.models.loading import load_model
from evo_attack.models.model import Model
from evo_attack.models.session import Session, open_session
from evo_attack.oracle.answers import Answers, discrepancy, unit_of
from evo_attack.oracle.counting import Oracle
from evo_attack.randomness import private_global_generators
from evo_attack.results.base import Note
from evo_attack.results.check import Checked
from evo_attack.results.commands import command, option_words
from evo_attack.results.notes import about_model, one_class
from evo_attack.settings import EngineSettings
from evo_attack.tasks import usual_mistakes
from evo_attack.tasks.class_learning import ClassLearner
from evo_attack.tasks.server_size import own_side
from evo_attack.tasks.usual_mistakes import Options

MOST_IMAGES, MOST_TO_CONFIRM, NOISE_IMAGES = 32, 128, 8
SOUND = 0.95
"""At this accuracy no other setting is tried."""
LUCK, LEAST_T = 0.02, 2.5
"""A lead is taken to be real below this chance, or above so many standard errors."""
WORST_FIT = -10.0
"""Or one hidden label would outweigh all the others."""
MOST_NAMES_IN_A_COMMAND = 100
OpenFor = Callable[[Model], ImageSource]


class _Tried(NamedTuple):
    """Per image: whether a setting is `right`, and its `fit`, the label's log-probability."""

    options: Options
    right: Tensor
    fit: Tensor
    sentence: str = ""

    @classmethod
    def of(cls, options: Options, answers: Answers, labels: Tensor) -> _Tried:
        column = labels.clamp(max=answers.scores.shape[1] - 1)[:, None]
        fit = answers.log_probabilities.gather(1, column)[:, 0].clamp(min=WORST_FIT)
        return cls(options, answers.predicted == labels, fit)

    def then(self, later: _Tried) -> _Tried:
        right, fit = torch.cat([self.right, later.right]), torch.cat([self.fit, later.fit])
        return self._replace(right=right, fit=fit)

    @property
    def correct(self) -> int:
        return int(self.right.sum())

    @property
    def rank(self) -> tuple[int, float]:
        return self.correct, float(self.fit.mean())

    @property
    def text(self) -> str:
        return shlex.join(option_words(self.options))


def noise(shape: Shape) -> Tensor:
    levels = torch.rand(NOISE_IMAGES, *shape) * torch.linspace(64, 255, NOISE_IMAGES).view(
        -1, 1, 1, 1
    )
    return levels.to(torch.uint8)


def run_check(
    model: Model, open_for: OpenFor | None, engine: EngineSettings, room: int | None = None
) -> Checked:
    """With a `room`, it takes fewer images, and leaves out the trials that would pass that."""
    most = MOST_IMAGES if room is None else min(MOST_IMAGES, room // 8)

    def batches(own: Model) -> list[tuple[Tensor, Tensor | None]]:
        return [_sample(own, open_for(own) if open_for else None, most)]

    with private_global_generators(seed=0):
        return ClassLearner(model, batches, engine, room).attempt(
            lambda own: _Check(own, open_for, engine, most, room).run()
        )


def _sample(model: Model, source: ImageSource | None, most: int) -> tuple[Tensor, Tensor | None]:
    if source is not None:
        return source.take(source.sample(most))
    if model.shape is None:
        raise InputError("The model does not say its input size. Give some images, or shape.")
    return noise(model.shape), None


class _Check:
    def __init__(
        self,
        model: Model,
        open_for: OpenFor | None,
        engine: EngineSettings,
        most_images: int,
        room: int | None,
    ) -> None:
        self.model, self.open_for, self.engine, self._room = model, open_for, engine, room
        self.source = source = open_for(model) if open_for else None
        self.places = source.sample(most_images) if source else []
        self.images, self.labels = _sample(model, source, most_images)
        self.queries, self.tried = model.learning_cost, dict[str, int]()

    def _oracle(self, session: Session, images: Tensor) -> Oracle:
        left = None if self._room is None else self._room - self.queries
        return Oracle(session, shape_of(images), self.engine, max_queries=left)

    def run(self) -> Checked:
        model, images, labels, engine = self.model, self.images, self.labels, self.engine
        with open_session(model, engine.device, engine.compile) as session:
            oracle = Oracle(session, shape_of(images), engine)
            first = _ask(oracle, images)
            began = time.perf_counter()
            # One goes alone, to show a model whose answers depend on the batch.
            second = [_ask(oracle, part).outputs for part in images.tensor_split([1]) if len(part)]
            rate = len(images) / (time.perf_counter() - began)
        self.queries += oracle.sent
        change = discrepancy(first.outputs, torch.cat(second), unit_of(first.outputs))
        repeats = bool((change <= oracle.rounding).all())
        remarks = list(about_model(model, oracle.stats().overhead))
        self.notes = [note for note in remarks if note.code != "untrained"]
        findings = [*_findings(first, repeats), *(n for n in remarks if n not in self.notes)]
        correct = None if labels is None else int((first.predicted == labels).sum())
        better: Options = {}
        if correct is not None and correct < SOUND * len(images):
            finding, better = self._diagnosis(first, oracle.classes)
            findings += filter(None, [finding])
        if model.takes_files and repeats and not first.are_labels:
            finding, better = self._resizing(first, better)
            findings += filter(None, [finding])
        if self.source and (fault := one_class(first.predicted, labels, model.classes)):
            findings.append(fault)
        classes = model.classes.count or oracle.classes
        request, reply = getattr(model.network, "first_exchange", None) or (None, None)
        return Checked(
            model.name, shape_of(images), model.layout, _kind(first, oracle, classes),
            classes, len(images), correct, repeats, round(rate, 1),
            self.queries, findings,
            torch.full_like(first.predicted, NONE) if labels is None else labels, first.predicted,
            first.confidence + (torch.nan if first.are_labels else 0),
            self.notes, self.tried, better,
            self._command(better), request, reply,
        )  # fmt: skip

    def _diagnosis(self, first: Answers, classes: int) -> tuple[Note | None, Options]:
        """What is wrong, if anything, and the options that would put it right."""
        assert self.labels is not None
        given, count = _Tried.of({}, first, self.labels), len(self.labels)
        self.tried["as given"] = correct = given.correct
        is_low = correct <= max(count * (1 / classes + 0.25), count / 2)
        opening = f"The model is right on {'only ' * is_low}{correct} of {count} images."
        inputs = self._inputs(given)
        # At a tie the input is blamed, since wrong colours can pass for another class order.
        trials = [*inputs, *self._class_orders(given, first.predicted, classes)]
        best = max(trials, key=lambda trial: trial.correct, default=given)
        if inputs and not _is_clearly_better(best, given):
            if best.correct <= correct:  # so few images may hide a gain that the scores show
                best = max(inputs, key=lambda trial: trial.rank[1])
            if not best.sentence and (best.correct > correct or best.rank[1] > given.rank[1]):
                with suppress(QueriesExhausted):
                    given, best = self._on_more_images(given, best)
        gain = f"With {best.text} it is right on {best.correct}"
        if len(best.right) > count:
            gain += f" of {len(best.right)}, against {given.correct} as given"
        if _is_clearly_better(best, given):
            code = "low_accuracy" if is_low else "better_setting"
            return Note(f"{opening} {best.sentence or gain + '.'}", code), best.options
        if best.correct > given.correct and not best.sentence:
            self.notes.append(Note(f"{gain}. So small a lead may be luck.", "small_lead"))
        if not is_low:
            return None, {}
        if (highest := int(self.labels.max())) >= classes:
            cause = f"The labels go up to {highest}, and it has {classes} classes."
        else:
            cause = (
                "No usual range, normalisation or channel order clearly helps: check its "
                "preprocessing and class order."
            )
        return Note(f"{opening} {cause}", "low_accuracy"), {}

    def _resizing(self, first: Answers, better: Options) -> tuple[Note | None, Options]:
        shape = shape_of(self.images)
        with open_session(self.model, self.engine.device) as session:
            oracle = self._oracle(session, self.images)
            side = own_side(oracle, self.images, first.confidence)
        self.queries += oracle.sent
        if side is None or shape[1:] == (side, side):
            return None, better
        own = shape_text((shape[0], side, side))
        text = (
            f"The server resizes images to {side} pixels a side, which blurs a change that is made "
            f"at {shape_text(shape[1:])}. An attacker would send that size: give --shape {own}, or "
            "the model will seem more robust than it is."
        )
        return Note(text, "server_resizes"), better | {"shape": own}

    def _inputs(self, given: _Tried) -> list[_Tried]:
        """The best first, less any with a needless change. Channel orders come last."""
        shape, trials = shape_of(self.images), list[_Tried]()

        def attempt(options: Options) -> None:
            if options and all(trial.options != options for trial in trials):
                # Its datatype may not hold these values, or the server may refuse them.
                with suppress(InputError, ModelError, QueriesExhausted):
                    trials.append(self._with(options, self.images, self.labels))
                    self.tried[trials[-1].text] = trials[-1].correct

        for options in usual_mistakes.other_inputs(self.model, shape):
            attempt(options)
        leader = max(trials, key=lambda trial: trial.rank, default=given)
        for own in (given, leader) if shape[0] == 3 else ():
            attempt(usual_mistakes.other_channel_order(self.model, own.options))
        needed = [
            trial
            for trial in trials
            if not any(
                other.options.items() < trial.options.items() and other.correct >= trial.correct
                for other in trials
            )
        ]
        return sorted(needed, key=lambda trial: trial.rank, reverse=True)

    def _class_orders(self, given: _Tried, predicted: Tensor, classes: int) -> Iterator[_Tried]:
        """The first that explains most images, at no query. Learned names have no order."""
        assert self.labels is not None
        orders = usual_mistakes.other_class_orders(self.model, self.labels, predicted, classes)
        for sentence, order in () if self.model.learning_cost else orders:
            right = predicted == order[self.labels]
            if right.sum() >= 0.6 * len(right) > given.correct:
                yield _Tried(self._renamed(order, classes), right, given.fit, sentence)
                return

    def _renamed(self, order: Tensor, classes: int) -> Options:
        """Class names in the model's own order, if they would renumber the labels so."""
        assert self.open_for and self.labels is not None
        names = {at: self.model.classes.name(label) for label, at in enumerate(order.tolist())}
        listed = [names.get(at, f"unused-{at}") for at in range(classes)]
        if classes <= MOST_NAMES_IN_A_COMMAND:
            with suppress(InputError):
                source = self.open_for(replace(self.model, classes=Classes(listed)))
                if torch.equal(source.take(self.places)[1], order[self.labels]):  # type: ignore[arg-type]
                    return {"class_names": listed}
        return {}

    def _on_more_images(self, *trials: _Tried) -> list[_Tried]:
        assert self.source is not None
        places = [at for at in self.source.sample(MOST_TO_CONFIRM) if at not in self.places]
        if not (places := places[: MOST_TO_CONFIRM - len(self.places)]):
            return list(trials)
        more = self.source.take(places)
        return [trial.then(self._with(trial.options, *more)) for trial in trials]

    def _with(self, options: Options, images: Tensor, labels: Tensor | None) -> _Tried:
        assert labels is not None
        with open_session(load_model(self.model, **options), self.engine.device) as session:
            oracle = self._oracle(session, images)
            try:
                answers = _ask(oracle, images)
            finally:
                self.queries += oracle.sent
        return _Tried.of(options, answers, labels)

    def _command(self, better: Options) -> str:
        model = load_model(self.model, **better).describe()
        unknown = dict.fromkeys(("source", "labels_source", "limit", "first"))
        return command("linf", [model], self.source.describe() if self.source else unknown)


def _is_clearly_better(trial: _Tried, given: _Tried) -> bool:
    """By a sign test on the images where the two differ, or by a paired test of their fits."""
    gains, losses = (int(a.sum()) for a in (trial.right & ~given.right, given.right & ~trial.right))
    by_luck = sum(math.comb(gains + losses, fewer) for fewer in range(losses + 1))
    change = trial.fit - given.fit
    fits_better = (
        len(change) > MOST_IMAGES and change.mean() > LEAST_T * change.std() / len(change) ** 0.5
    )
    return gains > losses and (by_luck / 2 ** (gains + losses) < LUCK or bool(fits_better))


def _ask(oracle: Oracle, images: Tensor) -> Answers:
    oracle.open(1, len(images))
    answers = oracle.ask(images.to(oracle.device))
    return Answers(
        answers.scores.cpu(), answers.normalised, answers.valid.cpu(), answers.outputs.cpu()
    )


def _kind(answers: Answers, oracle: Oracle, classes: int) -> str:
    shown = int(answers.shown.sum(1).max())
    if not answers.normalised or shown >= classes:
        return oracle.output_kind
    return "labels" if answers.are_labels else f"probabilities, of at most {shown} classes"


def _findings(answers: Answers, repeats: bool) -> Iterator[Note]:
    if not answers.valid.all():
        yield Note(
            "Some scores are NaN or infinite. Half precision may have overflowed.", "invalid"
        )
    elif (
        len(answers.valid) > 1
        and (answers.scores == answers.scores[0]).all()
        and not answers.are_labels
    ):
        yield Note(
            "Every image gets the same scores. The input may be on the wrong scale, or ignored.",
            "flat",
        )
    if not repeats:
        yield Note(
            "The same image gets different answers. Dropout, augmentation or batch statistics "
            "may be left on.",
            "answers_vary",
        )
