"""A finished run's saved images, tried on another model."""

import io
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from evo_attack.data.pictures import fitted, open_picture
from evo_attack.errors import InputError
from evo_attack.models.model import Model
from evo_attack.models.session import open_session
from evo_attack.oracle.counting import Oracle
from evo_attack.randomness import private_global_generators
from evo_attack.results.replay import Replayed
from evo_attack.settings import EngineSettings, require_jpeg_quality
from evo_attack.storage.folder import RunFolder
from evo_attack.tasks.class_learning import ClassLearner

_NAMING = ("label_name", "target_name", "class_name")
_TO_LEARN_FROM = 8
"""Few will do, since the run names every class that matters."""


def run_replay(
    folder: RunFolder, model: Model, jpeg: int | None, engine: EngineSettings
) -> Replayed:
    if jpeg is not None:
        require_jpeg_quality("jpeg", jpeg)
    record = folder.record()
    if record["kind"] not in ("attack", "fooling") or "model" not in record:
        raise InputError(f"{folder.path} holds no attack or fooling images to replay.")
    if record["settings"].get("criterion"):
        raise InputError(
            f"A replay judges by the top class, and the run in {folder.path} had another criterion."
        )
    is_attack = record["kind"] == "attack"
    if is_attack:
        rows = [row for row in folder.rows() if row["adversarial"]]
        files, shape = [row["adversarial"] for row in rows], record["images"]["shape"]
    else:
        rows = [row for row in folder.rows() if row["predicted"] == row["class"]]
        files, shape = [row["image"] for row in rows], record["settings"]["shape"]

    named = [row[key] for row in rows for key in _NAMING if row.get(key)]

    def batches(own: Model) -> Iterator[tuple[Tensor, None]]:
        for name in files[:_TO_LEARN_FROM]:
            picture = open_picture(folder.file(name))
            yield fitted(picture, own.shape or tuple(shape), own.format)[None], None

    learner = ClassLearner(model, batches, engine, wanted=named or None)
    return learner.attempt(partial(_replay, folder, rows, files, shape, jpeg, engine))


def _replay(
    folder: RunFolder,
    rows: list[dict[str, str]],
    files: list[str],
    shape: Any,
    jpeg: int | None,
    engine: EngineSettings,
    model: Model,
) -> Replayed:
    record = folder.record()
    is_attack = record["kind"] == "attack"
    jpegs = (folder.file(name).read_bytes() for name in files if name.endswith(".jpg"))
    with (
        model.jpeg.sending_as_they_are(jpegs) if model.jpeg else nullcontext(),
        open_session(model, engine.device, engine.compile) as session,
        private_global_generators(0),
    ):
        oracle = Oracle(session, model.shape or tuple(shape), engine)
        predicted, confidence = _ask(oracle, model, folder, files, jpeg)
        eligible = torch.ones_like(predicted, dtype=torch.bool)
        if is_attack:
            labels = _classes(rows, "label", record, model, oracle)
            originals = [row["original"] for row in rows]
            eligible = _ask(oracle, model, folder, originals, jpeg)[0] == labels
        if is_attack and record["settings"]["target"] is None:
            meets_goal = (predicted != labels) & (predicted >= 0)
        else:
            wanted = _classes(rows, "target" if is_attack else "class", record, model, oracle)
            meets_goal = predicted == wanted
    sent = oracle.sent + model.learning_cost
    return Replayed(
        files, eligible, eligible & meets_goal, predicted, confidence, model.name, jpeg, sent
    )


def _ask(
    oracle: Oracle, model: Model, folder: RunFolder, files: list[str], jpeg: int | None
) -> tuple[Tensor, Tensor]:
    predicted, confidence = torch.zeros(len(files), dtype=torch.int64), torch.zeros(len(files))
    oracle.open(1, len(files))
    for start in range(0, len(files), oracle.chunk_size):
        part = slice(start, start + oracle.chunk_size)
        pictures = (_compressed(open_picture(folder.file(name)), jpeg) for name in files[part])
        images = torch.stack([fitted(picture, oracle.shape, model.format) for picture in pictures])
        answers = oracle.ask(images.to(oracle.device))
        predicted[part], confidence[part] = answers.predicted, answers.confidence
        oracle.note_grades(answers)
    return predicted, confidence + (0 if oracle.graded else torch.nan)


def _compressed(picture: Image.Image, quality: int | None) -> Image.Image:
    if quality is None:
        return picture
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality)
    return Image.open(file)


def _classes(
    rows: list[dict[str, str]], column: str, record: dict[str, Any], model: Model, oracle: Oracle
) -> Tensor:
    """The rows' classes among this model's: the same numbers, unless its names say otherwise."""
    indices = [int(row[column]) for row in rows]
    names = [row[f"{column}_name"] for row in rows]
    same_count = not rows or record["model"]["classes"] == oracle.classes
    if model.classes.other is not None and not model.classes.are_words:
        same_count = True  # numbers, of which it has shown only some
    if record["model"]["named"] and model.classes.are_words:
        same_count &= not (model.learning_cost or record.get("learned_classes"))
        indices = model.classes.counterparts(indices, names, same_count)
    elif not same_count:
        raise InputError(
            f"The run's model has {record['model']['classes']} classes and {model.name} has "
            f"{oracle.classes}. They can be matched only if both have class names."
        )
    return torch.tensor(indices, dtype=torch.int64)
