"""Results as the rows of results.csv, and the pictures that those rows name."""

import math
from dataclasses import fields
from pathlib import PurePosixPath
from typing import Any

from torch import Tensor

import cppn
from evo_attack.data.classes import NONE, Classes
from evo_attack.data.pictures import save_pngs
from evo_attack.data.source import ImageSource
from evo_attack.results.attack import Rows, Status
from evo_attack.results.fooling import Fooled
from evo_attack.storage.folder import RunFolder, file_stem

PICTURES = ("original", "adversarial")
"""The columns that name a picture, and the subfolders that hold them."""


def append_to_table(folder: RunFolder, rows: list[dict[str, Any]], *pictures: Any) -> None:
    """With each row's original and adversarial image, saved first so that no row names a gap."""
    for column, images in zip(PICTURES, pictures, strict=True):
        named = {PurePosixPath(row[column]).name: at for at, row in enumerate(rows) if row[column]}
        save_pngs(folder.file(column), {name: images[at] for name, at in named.items()})
    folder.append_rows(rows)


def table_rows(rows: Rows, source: ImageSource, classes: Classes) -> list[dict[str, Any]]:
    columns = {field.name: getattr(rows, field.name) for field in fields(Rows)}
    columns["given_index"] = source.place_among_given(rows.index)
    lists = [
        values.tolist() if isinstance(values, Tensor) else values for values in columns.values()
    ]
    searches = [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]
    return [_row(search, source.names[search["index"]], classes) for search in searches]


def _row(search: dict[str, Any], name: str, classes: Classes) -> dict[str, Any]:
    def class_cells(column: str, index: int) -> dict[str, object]:
        cells = ("", "") if index == NONE else (index, classes.name(index))
        return dict(zip((column, f"{column}_name"), cells, strict=True))

    def number_cells(*columns: str) -> dict[str, str]:
        return {key: "" if math.isnan(search[key]) else f"{search[key]:.7g}" for key in columns}

    index, target = search["given_index"], search["targets"]
    fooled, stem = search["status"] == Status.FOOLED, f"{index:06d}"
    if name != str(index):
        stem += f"-{file_stem(PurePosixPath(name).stem)}"
    aim = "" if target == NONE else f"-to-{target}"
    return {
        "index": index,
        "name": name,
        "status": search["status"].value,
        "detail": search["detail"],
        "queries": search["queries"],
        **class_cells("label", search["labels"]),
        **class_cells("target", target),
        "correct": int(search["correct"]),
        **class_cells("clean_predicted", search["clean_predicted"]),
        **number_cells("clean_confidence"),
        **class_cells("predicted", search["predicted"]),
        **number_cells("confidence", "distance", "distortion"),
        "original": f"original/{stem}.png" if fooled else "",
        "adversarial": f"adversarial/{stem}{aim}.png" if fooled else "",
        "first_success": search["first_success"] if fooled else "",
    }


def save_fooled(fooled: Fooled, classes: Classes, folder: RunFolder) -> None:
    rows, pictures, success = [], {}, fooled.success
    for cell, index in enumerate(fooled.classes.tolist()):
        name, predicted = classes.name(index), int(fooled.predicted[cell])
        confidence = float(fooled.confidence[cell])
        stem = f"{index:04d}" if name == str(index) else f"{index:04d}-{file_stem(name)}"
        image, genome = f"images/{stem}.png", ""
        pictures[f"{stem}.png"] = fooled.images[cell]
        if fooled.genomes is not None:
            genome = f"genomes/{stem}.json"
            cppn.save(fooled.genomes[cell], folder.new_file(genome))
        rows.append({
            "class": index,
            "class_name": name,
            "fooled": int(success[cell]),
            "confidence": "" if math.isnan(confidence) else f"{confidence:.8g}",
            "predicted": "" if predicted == NONE else predicted,
            "predicted_name": "" if predicted == NONE else classes.name(predicted),
            "image": image,
            "genome": genome,
        })  # fmt: skip
    save_pngs(folder.file("images"), pictures)
    folder.write_rows(rows)
    folder.write_rows(fooled.history, "history.csv")
    files = [str(row[column]) for row in rows for column in ("image", "genome") if row[column]]
    folder.update(
        files=folder.checksums([*files, "results.csv"]),
        encoding=fooled.encoding.describe(),
        settings=fooled.settings,
        summary=fooled.summary(),
    )
