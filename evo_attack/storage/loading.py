"""A finished run folder, as the result that wrote it. No model is asked."""

import csv
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from deap.tools import Logbook
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

import cppn
from cppn.population import UNUSED
from evo_attack.data.classes import NONE, Classes
from evo_attack.data.pictures import read_picture
from evo_attack.errors import InputError, described
from evo_attack.evolve.shrinking import no_trail
from evo_attack.methods.audit_steps import usual_threats
from evo_attack.methods.stored import restored
from evo_attack.methods.suites import Entry
from evo_attack.models.exporting import MODEL_FILE
from evo_attack.models.loading import load_model
from evo_attack.results import verdicts
from evo_attack.results.attack import Result, Rows, Status, TrainedPatch
from evo_attack.results.audit import Audit
from evo_attack.results.base import Note, notes_of
from evo_attack.results.comparison import Comparison, Trial
from evo_attack.results.fooling import Fooled
from evo_attack.results.formatting import is_universal_patch
from evo_attack.results.least_changes import LeastChanges
from evo_attack.results.training import Trained
from evo_attack.storage.attack_store import restored_rows, saved_units, unfooled
from evo_attack.storage.checkpoints import Checkpoint, under
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.tables import GENOMES, LEAST_CHANGES
from evo_attack.whitebox.training_settings import Training

Record = dict[str, Any]
Line = dict[str, str]
_MEASURES = ("clean_confidence", "confidence", "distance", "distortion")


def read_result(folder: RunFolder) -> Any:
    record = folder.finished_record()
    if "parts" in record:
        return [read_result(RunFolder(folder.file(part))) for part in record["parts"]]
    readers = {
        "attack": _attack,
        "fooling": _fooling,
        "training": _training,
        "comparison": _comparison,
        "audit": _audit,
    }
    try:
        return readers[record["kind"]](folder, record)
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError, csv.Error, SafetensorError) as error:
        raise InputError(
            f"Cannot read the run in {folder.path}: a file is missing, or has been edited or "
            f"saved again in another form, as by a spreadsheet ({described(error)})."
        ) from error


def _attack(folder: RunFolder, record: Record) -> Result:
    summary, method = record["summary"], restored(record["method"])
    # A spreadsheet may have sorted them.
    lines = sorted(_lines(folder), key=lambda line: (int(line["index"]), int(line["target"] or 0)))
    status = [Status(line["status"]) for line in lines]
    queries, units = _numbers(lines, "queries"), list(saved_units(folder))
    rows = Rows(
        **{name: _numbers(lines, name) for name in ("index", "clean_predicted", "predicted")},
        **{name: _numbers(lines, name, float) for name in _MEASURES},
        labels=_numbers(lines, "label"),
        targets=_numbers(lines, "target"),
        correct=_numbers(lines, "correct").bool(),
        status=status,
        detail=[line["detail"] for line in lines],
        queries=queries,
        trail=no_trail(len(lines)),
        first_success=_numbers(
            lines, "first_success" if "first_success" in lines[0] else "queries"
        ),
    )
    counts = (
        len(rows.index.unique()),
        int(rows.attacked.sum()),
        int(rows.success.sum()),
        int(queries.sum()),
    )
    if counts != tuple(summary[key] for key in ("images", "attacked", "fooled", "queries")):
        raise ValueError("the rows of results.csv do not add up to its summary")
    if sum(len(tensors["index"]) for tensors, _ in units) == len(rows):  # the table has 7 digits
        saved = Rows.joined([restored_rows(*unit) for unit in units])
        saved = saved.taken(saved.index.argsort(stable=True))
        rows = replace(rows, **{name: getattr(saved, name) for name in (*_MEASURES, "trail")})
    if "first_success" not in lines[0]:
        varies = any(values["tally"]["varies"] for _, values in units)
        rows = verdicts.of_format_1(rows, method, record["settings"]["budget"], varies)
    history, patch = Logbook(), None
    history += [
        {"unit": at, **line} for at, (_, values) in enumerate(units) for line in values["history"]
    ]
    if is_universal_patch(summary):
        with Image.open(folder.file("patch.png")) as picture:
            image = torch.from_numpy(np.array(picture)).permute(2, 0, 1)
        patch = TrainedPatch(
            image, [(p["area"], p["fooled"], p["attacked"]) for p in summary["success_by_area"]]
        )
    return Result.joined(
        [rows],
        names=[line["name"] for line in lines],
        method=method,
        **{
            key: summary[key]
            for key in ("criterion", "reads_classes", "mask", "overhead", "labelled")
        },
        surrogate_passes=summary["surrogate_passes"],
        surrogate_seconds=summary["surrogate_seconds"],
        classes=_classes(record, lines, ("label", "target", "clean_predicted", "predicted")),
        fault=Note(summary["fault"], "one_class") if summary.get("fault") else None,
        history=history,
        patch=patch,
        settings=record["settings"],
        read_adversarial=partial(_adversarial, folder, lines, record.get("top_ups", 0)),
        **_shared(folder, summary),
    )


def _adversarial(folder: RunFolder, lines: list[Line], top_ups: int) -> Tensor:
    folder.require_same_results(top_ups)
    places, originals = list[int](), dict[int, Tensor]()
    for number, (tensors, _) in enumerate(saved_units(folder)):
        places += tensors["index"].tolist()
        if saved := unfooled(folder, number).load():
            originals |= zip(saved[0]["places"].tolist(), saved[0]["images"], strict=True)
    images = [
        read_picture(folder.file(line["adversarial"]))
        if line["adversarial"]
        else originals.get(place)
        for line, place in zip_longest(lines, sorted(places))
    ]
    if any(image is None for image in images):
        raise InputError(
            f"{folder.path} does not hold the images that were not fooled. Its successes are in "
            "adversarial/, and the call that made it reads all back."
        )
    return torch.stack(cast(list[Tensor], images))


def _fooling(folder: RunFolder, record: Record) -> Fooled:
    summary, lines = record["summary"], _lines(folder)
    if len(lines) != summary["classes"]:
        raise ValueError("the rows of results.csv do not add up to its summary")
    chosen = record["settings"].get("classes") or range(len(lines))
    by_class = {int(line["class"]): line for line in lines}
    lines = [by_class[index] for index in chosen]
    genomes: Any = None
    if lines[0]["genome"]:
        genomes = _joined([cppn.load(folder.file(line["genome"])) for line in lines])
    elif GENOMES in record.get("files", {}):
        genomes = load_file(folder.file(GENOMES))["genomes"]
    return Fooled(
        classes=_numbers(lines, "class"),
        images=torch.stack([read_picture(folder.file(line["image"])) for line in lines]),
        confidence=_numbers(lines, "confidence", float),
        predicted=_numbers(lines, "predicted"),
        queries=summary["queries"],
        overhead=summary["overhead"],
        history=_history(folder, whole=("generation", "queries")),
        genomes=genomes,
        encoding=restored(record["encoding"]),
        settings=record["settings"],
        names=_classes(record, lines, ("class", "predicted")),
        **_shared(folder, summary),
    )


def _training(folder: RunFolder, record: Record) -> Trained:
    summary = record["summary"]
    model: Any = load_model(folder.path) if folder.file(MODEL_FILE).exists() else None
    return Trained(
        model, Training(**record["method"]), _history(folder, whole=("epoch",)),
        summary["best_epoch"], summary["held_out"], summary["before"], summary["final"],
        **_shared(folder, summary), rounds=summary["rounds"],
    )  # fmt: skip


def _comparison(folder: RunFolder, record: Record) -> Comparison:
    summary = record["summary"]
    suite = record["identity"]["comparison"]
    entries = [Entry(restored(method), labels_only) for method, labels_only in suite["methods"]]
    for place in suite["with_surrogate"]:
        entries[place] = entries[place]._replace(with_surrogate=True)
    entries *= len(suite["models"])
    entries += [Entry(restored(method), last=True) for method in record.get("last_searches", ())]
    return Comparison(
        _trials(folder, summary, entries),
        notes_of(summary, "finding"),
        record["settings"]["budget"],
        **_shared(folder, summary),
    )


def _audit(folder: RunFolder, record: Record) -> Audit:
    summary = record["summary"]
    entries = [Entry(restored(method), *flags) for method, *flags in record["entries"]]
    changes = LeastChanges(_trials(folder, summary, entries))
    if (saved := Checkpoint(folder, LEAST_CHANGES).load()) is None:
        raise folder.lost_checkpoint()
    changes.distance, changes.found_by = (under(key, saved[0]) for key in ("distance", "found_by"))
    judged = [case["threat"] for case in summary["worst_case"]]
    threats = [own for own in usual_threats(record["images"]["shape"]) if str(own) in judged]
    fooled = read_result(RunFolder(folder.file(record["fooling"]))) if record["fooling"] else None
    return Audit(
        summary["model"], changes, threats, fooled, summary["check"], notes_of(summary, "finding"),
        summary["allowance"], **_shared(folder, summary),
    )  # fmt: skip


def _trials(folder: RunFolder, summary: Record, entries: list[Entry]) -> list[Trial]:
    trials = []
    for line, entry in zip(summary["trials"], entries, strict=True):
        result = read_result(RunFolder(folder.file(line["run"]))) if line["run"] else None
        skipped = line["skipped"] and Note(line["skipped"], line.get("skipped_code") or "")
        sent = (line["queries"] or 0) + (sum(result.overhead.values()) if result else 0)
        trials.append(Trial(line["model"], entry, line["method"], result, skipped, sent))
    return trials


def _shared(folder: RunFolder, summary: Record) -> Record:
    return {"notes": notes_of(summary), "seconds": summary["seconds"], "folder": folder.path}


def _lines(folder: RunFolder, name: str = "results.csv") -> list[Line]:
    if not (lines := [line for line in folder.rows(name) if any(line.values())]):
        raise ValueError(f"{name} has no rows")
    return lines


def _numbers(lines: list[Line], column: str, kind: type = int) -> Tensor:
    missing = NONE if kind is int else torch.nan
    values = [kind(line[column]) if line[column] else missing for line in lines]
    return torch.tensor(values, dtype=torch.int64 if kind is int else torch.float32, device="cpu")


def _history(folder: RunFolder, whole: tuple[str, ...]) -> Logbook:
    history = Logbook()
    for line in _lines(folder, "history.csv"):
        history.record(
            **{key: (int if key in whole else float)(cell) for key, cell in line.items()}
        )
    return history


def _classes(record: Record, lines: list[Line], columns: tuple[str, ...]) -> Classes:
    """An older folder has only the names that its table uses."""
    if record.get("class_names") or not record["summary"].get("reads_classes", True):
        return Classes(record["class_names"])
    used = {line[column]: line[f"{column}_name"] for line in lines for column in columns}
    return Classes(
        used.get(str(index), index) for index in range(record["model"].get("classes", 2))
    )


def _joined(genomes: list[cppn.Population]) -> cppn.Population:
    arrays = {}
    for name in genomes[0].arrays():
        parts, filler = (
            [getattr(genome, name) for genome in genomes],
            UNUSED * (name in ("activation", "source")),
        )
        widest = max(part.shape[1] for part in parts)
        arrays[name] = torch.cat(
            [F.pad(part, (0, widest - part.shape[1]), value=filler) for part in parts]
        )
    return cppn.Population(genomes[0].channels, **arrays, tiles=genomes[0].tiles)
