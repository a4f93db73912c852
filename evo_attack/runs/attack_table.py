"""Finished searches as rows of results.csv, and the pictures that those rows name."""

import math
from dataclasses import fields
from pathlib import PurePosixPath
from typing import Any

from torch import Tensor

from evo_attack.classes import Classes
from evo_attack.data.pictures import save_pngs
from evo_attack.data.source import ImageSource
from evo_attack.results import NONE, Rows, Status
from evo_attack.runs.folder import RunFolder, file_stem
from evo_attack.runs.unit import Finished

PICTURES = ("original", "adversarial")
"""The columns that name a picture, and the subfolders that hold them."""


def append_to_table(
    folder: RunFolder, finished: Finished, source: ImageSource, classes: Classes
) -> list[dict[str, Any]]:
    rows = table_rows(finished.rows, source, classes)
    # Pictures first: a row never names a file that is not there.
    for column, images in zip(PICTURES, (finished.originals, finished.adversarial), strict=True):
        named = {PurePosixPath(row[column]).name: at for at, row in enumerate(rows) if row[column]}
        save_pngs(folder.file(column), {name: images[at] for name, at in named.items()})
    folder.append_rows(rows)
    return rows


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
