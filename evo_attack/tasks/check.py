"""A few queries that show whether a model is set up right, and the likely cause if it is not."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evo_attack.data.classes import NONE
from evo_attack.data.image_format import shape_of
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError
from evo_attack.models.model import Model
from evo_attack.models.session import open_session
from evo_attack.oracle.answers import Answers, discrepancy, unit_of
from evo_attack.oracle.counting import Oracle
from evo_attack.randomness import private_global_generators
from evo_attack.results.base import Note
from evo_attack.results.check import Checked
from evo_attack.results.notes import one_class
from evo_attack.settings import EngineSettings

MOST_IMAGES = 32
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def run_check(model: Model, source: ImageSource | None, engine: EngineSettings) -> Checked:
    with private_global_generators(seed=0):
        images, labels = _sample(model, source)
        shape = shape_of(images)
        with open_session(model, engine.device, engine.compile) as session:
            oracle = Oracle(session, shape, engine)
            first = _ask(oracle, images)
            began = time.perf_counter()
            # One goes alone, to show a model whose answers depend on the batch.
            second = [_ask(oracle, part).outputs for part in images.tensor_split([1]) if len(part)]
            rate = len(images) / (time.perf_counter() - began)
        change = discrepancy(first.outputs, torch.cat(second), unit_of(first.outputs))
        repeats = bool((change <= oracle.rounding).all())
        findings = list(_findings(first, repeats))
        correct, queries = None, oracle.sent
        if labels is not None:
            correct = int((first.predicted == labels).sum())
            if correct <= max(len(images) * (1 / oracle.classes + 0.25), len(images) / 2):
                cause, spent = _likely_cause(
                    model, images, labels, first.predicted, oracle.classes, engine
                )
                text = f"The model is right on only {correct} of {len(images)} images. {cause}"
                findings.append(Note(text, "low_accuracy"))
                queries += spent
        if source is not None and (fault := one_class(first.predicted, labels, model.classes)):
            findings.append(fault)
    return Checked(
        model.name, shape, model.layout, _kind(first, oracle), oracle.classes, len(images), correct,
        repeats, round(rate, 1), queries, findings,
        torch.full_like(first.predicted, NONE) if labels is None else labels, first.predicted,
        first.confidence + (torch.nan if first.are_labels else 0),
    )  # fmt: skip


def _sample(model: Model, source: ImageSource | None) -> tuple[Tensor, Tensor | None]:
    if source is not None:
        return source.take(source.sample(MOST_IMAGES))
    if model.shape is None:
        raise InputError("The model does not say its input size. Give some images, or shape.")
    levels = torch.rand(8, *model.shape) * torch.linspace(64, 255, 8).view(8, 1, 1, 1)
    return levels.to(torch.uint8), None


def _ask(oracle: Oracle, images: Tensor) -> Answers:
    oracle.open(1, len(images))
    answers = oracle.ask(images.to(oracle.device))
    return Answers(
        answers.scores.cpu(), answers.normalised, answers.valid.cpu(), answers.outputs.cpu()
    )


def _kind(answers: Answers, oracle: Oracle) -> str:
    shown = int(answers.shown.sum(1).max())
    if not answers.normalised or shown == oracle.classes:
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


def _likely_cause(
    model: Model,
    images: Tensor,
    labels: Tensor,
    predicted: Tensor,
    classes: int,
    engine: EngineSettings,
) -> tuple[str, int]:
    """A sentence, and the queries that it took to try the usual mistakes."""
    enough = 0.6 * len(images)
    for shift in (1, -1):
        if (predicted == labels + shift).sum() >= enough:
            return f"Its classes are the labels {shift:+d}: one of the two counts from 1.", 0
    if labels.max() >= classes:
        return f"The labels go up to {int(labels.max())}, and it has {classes} classes.", 0
    distinct = labels.unique()
    usual = torch.stack([predicted[labels == label].mode().values for label in distinct])
    steady = (predicted == usual[torch.searchsorted(distinct, labels)]).sum() >= 0.75 * len(images)
    if (
        steady
        and 2 * len(distinct) <= len(images)
        and len(usual.unique()) >= max(2, 0.8 * len(distinct))
    ):
        return "It tells the classes apart, so the labels probably follow another class order.", 0

    plain: dict[str, Any] = {"input_range": (0, 1), "mean": (0,), "std": (1,)}
    trials = {
        "--input-range 0,1 and no mean or std": plain,
        "--input-range 0,255": plain | {"input_range": (0, 255)},
        "--input-range=-1,1": plain | {"input_range": (-1, 1)},
    }
    if images.shape[1] == 3:
        trials["--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"] = plain | _IMAGENET
    if model.layout.startswith("flat"):
        other = "flat-nhwc" if model.layout == "flat-nchw" else "flat-nchw"
        trials[f"--layout {other}"] = {"layout": other}
    spent, best = 0, (int((predicted == labels).sum()) + max(2, len(images) // 8), "")
    for advice, changes in trials.items():
        with open_session(replace(model, **changes), engine.device) as session:
            oracle = Oracle(session, shape_of(images), engine)
            try:
                best = max(best, (int((_ask(oracle, images).predicted == labels).sum()), advice))
                spent += oracle.sent
            except InputError:  # values that its datatype cannot hold
                continue
    if best[1]:
        return f"With {best[1]} it is right on {best[0]}.", spent
    return "No usual range or normalisation helps: check its preprocessing and class order.", spent
