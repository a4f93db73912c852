"""Results as the rows of results.csv, and the pictures that those rows name."""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from safetensors.torch import save
from torch import Tensor

import cppn
from evo_attack.data.classes import Classes
from evo_attack.data.pictures import save_pictures
from evo_attack.data.source import ImageSource
from evo_attack.results.attack import Rows, Status
from evo_attack.results.audit import Audit
from evo_attack.results.base import Table, rows_of
from evo_attack.results.fooling import Fooled
from evo_attack.storage.checkpoints import Checkpoint, prefixed
from evo_attack.storage.folder import RunFolder, file_stem, replace_file

GENOMES, LEAST_CHANGES = "genomes.safetensors", "least-changes"
PICTURES = ("original", "adversarial")
"""The columns that name a picture, and the subfolders that hold them."""


def append_to_table(folder: RunFolder, rows: list[dict[str, Any]], *pictures: Any) -> None:
    """With each row's original and adversarial image, saved first so that no row names a gap."""
    for column, images in zip(PICTURES, pictures, strict=True):
        named = {PurePosixPath(row[column]).name: at for at, row in enumerate(rows) if row[column]}
        save_pictures(folder.file(column), {name: images[at] for name, at in named.items()})
    folder.append_rows(rows)


def table_rows(
    rows: Rows, source: ImageSource, classes: Classes, suffix: str
) -> list[dict[str, Any]]:
    """From rows whose `index` is their image's place in the source."""
    names = [source.names[place] for place in rows.index.tolist()]
    given = replace(Rows.joined([rows]), index=source.place_among_given(rows.index))
    lines = _cells(given.columns(names, classes), digits=7)
    for line in lines:
        fooled, stem = line["status"] == Status.FOOLED, f"{line['index']:06d}"
        if line["name"] != str(line["index"]):
            stem += f"-{file_stem(PurePosixPath(line['name']).stem)}"
        aim = "" if line["target"] == "" else f"-to-{line['target']}"
        line["original"] = f"original/{stem}.png" if fooled else ""
        line["adversarial"] = f"adversarial/{stem}{aim}.{suffix}" if fooled else ""
        line["first_success"] = line.pop("first_success")  # last, after the columns of format 1
    return lines


def save_fooled(fooled: Fooled, folder: RunFolder, jpegs: list[bytes] | None = None) -> None:
    """`jpegs` are the files that the model was sent, if it takes those."""
    rows, pictures = _cells(fooled.table(), digits=9), dict[str, Tensor | bytes]()
    for cell, row in enumerate(rows):
        stem = f"{row['class']:04d}"
        stem += "" if row["class_name"] == str(row["class"]) else f"-{file_stem(row['class_name'])}"
        name = f"{stem}.jpg" if jpegs else f"{stem}.png"
        pictures[name] = (jpegs or fooled.images)[cell]
        row["image"], row["genome"] = f"images/{name}", ""
        if isinstance(fooled.genomes, cppn.Population):
            row["genome"] = f"genomes/{stem}.json"
            cppn.save(fooled.genomes[cell], folder.new_file(row["genome"]))
    files = [row[column] for row in rows for column in ("image", "genome") if row[column]]
    if isinstance(fooled.genomes, Tensor):
        replace_file(folder.file(GENOMES), save({"genomes": fooled.genomes.contiguous()}))
        files.append(GENOMES)
    save_pictures(folder.file("images"), pictures)
    folder.write_rows(rows)
    folder.write_rows(fooled.history, "history.csv")
    folder.update(
        files=folder.checksums([*files, "results.csv"]),
        encoding=fooled.encoding.describe(),
        settings=fooled.settings,
        summary=fooled.summary(),
    )


def save_audit(audit: Audit, folder: RunFolder, **description: Any) -> None:
    table, summary = audit.table(), audit.summary()
    runs = [trial["run"] for trial in summary["trials"]]
    for family in audit.least:
        finders = audit.changes.found_by[family].tolist()
        table[f"{family}_run"] = [runs[place] if place >= 0 else None for place in finders]
    folder.write_rows(_cells(table, digits=7))
    exact = prefixed("distance", audit.changes.distance) | prefixed(
        "found_by", audit.changes.found_by
    )
    Checkpoint(folder, LEAST_CHANGES).save(exact, {})
    lines = [
        {"model": audit.model, "threat": str(threat), "index": index, "status": status.value}
        for threat in audit.threats
        for index, status in zip(audit.index.tolist(), audit.statuses(threat), strict=True)
    ]
    folder.write_rows(lines, "worst-case.csv")
    entries = [[t.entry.method.describe(), *t.entry[1:]] for t in audit.trials]
    fooling = audit.fooled.folder.name if audit.fooled and audit.fooled.folder else None
    folder.update(**description, entries=entries, fooling=fooling, summary=summary)


def _cells(table: Table, digits: int) -> list[dict[str, Any]]:
    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return f"{value:.{digits}g}"
        return "" if value is None else int(value) if isinstance(value, bool) else value

    return rows_of({name: list(map(cell, column)) for name, column in table.items()})
