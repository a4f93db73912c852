"""Where an attack's finished units go: into memory, and into the run folder if there is one."""

import os
import zlib
from dataclasses import asdict, fields, replace

import torch
from deap.tools import Logbook
from torch import Tensor

from evo_attack.classes import Classes
from evo_attack.data.pictures import read_png
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError
from evo_attack.results import Rows, Status
from evo_attack.runs.attack_table import PICTURES, append_to_table
from evo_attack.runs.checkpoints import Checkpoint
from evo_attack.runs.folder import RunFolder
from evo_attack.runs.unit_job import Accuracy, UnitOutcome
from evo_attack.tally import Tally


class AttackStore:
    def __init__(self, source: ImageSource, classes: Classes, folder: RunFolder | None) -> None:
        self._source, self._classes, self._folder = source, classes, folder
        self.parts: list[Rows] = []
        self.units = self.fooled = self._table_bytes = self._table_checksum = 0
        self.tally, self.accuracy, self.history = Tally(), Accuracy(), Logbook()
        self._places: list[Tensor] = []
        self._images: list[Tensor] | None = [] if folder is None or source.in_memory else None

    def resume(self, units: int) -> None:
        """Take in those of the `units` that the folder has, and drop what the next one left."""
        if self._folder is None:
            return
        while saved := self._checkpoint().load():
            tensors, values = saved
            rows = Rows(
                **tensors, status=list(map(Status, values["status"])), detail=values["detail"]
            )
            self._count(
                rows, values["history"], Tally(**values["tally"]), Accuracy(**values["accuracy"])
            )
            (self._table_bytes, self._table_checksum), self._images = values["table"], None
        table = self._folder.file("results.csv")
        content = table.read_bytes() if table.exists() else b""
        saved_part = content if self.units == units else content[: self._table_bytes]
        if zlib.crc32(saved_part) != self._table_checksum:
            raise InputError(
                f"{table} has been edited since its run saved it, so it is left alone."
            )
        if len(content) > len(saved_part):
            os.truncate(table, len(saved_part))
        if self.units < units:
            kept = (
                {row[key] for row in self._folder.rows() for key in PICTURES}
                if saved_part
                else set()
            )
            for key in PICTURES:
                for path in self._folder.file(key).glob("[0-9]" * 6 + "*.png"):
                    if f"{key}/{path.name}" not in kept:
                        path.unlink()

    def add(self, outcome: UnitOutcome) -> None:
        """A unit that failed goes into the table, but no checkpoint calls it done."""
        for finished in outcome.finished:
            if self._images is not None:
                self._images.append(finished.adversarial)
            if self._folder is not None:
                append_to_table(self._folder, finished, self._source, self._classes)
        if outcome.finished[-1].failure:
            return
        rows = Rows.joined([finished.rows for finished in outcome.finished])
        history = [line for finished in outcome.finished for line in finished.history]
        if self._folder is not None:
            columns = {column.name: getattr(rows, column.name) for column in fields(Rows)}
            values = {name: columns.pop(name) for name in ("status", "detail")}
            values |= {
                "history": history,
                "tally": asdict(outcome.tally),
                "accuracy": asdict(outcome.accuracy),
            }
            with self._folder.file("results.csv").open("rb") as table:
                table.seek(self._table_bytes)
                self._table_checksum = zlib.crc32(table.read(), self._table_checksum)
                self._table_bytes = table.tell()
            values["table"] = self._table_bytes, self._table_checksum
            self._checkpoint().save(columns, values)
        self._count(rows, history, outcome.tally, outcome.accuracy)

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._folder, f"unit-{self.units}")

    def _count(self, rows: Rows, history: list[dict], tally: Tally, accuracy: Accuracy) -> None:
        self.parts.append(replace(rows, index=self._source.place_among_given(rows.index)))
        self._places.append(rows.index)
        self.history += [{"unit": self.units, **line} for line in history]
        self.tally = self.tally.then(tally)
        self.accuracy = self.accuracy if self.accuracy.warning else accuracy
        self.units, self.fooled = self.units + 1, self.fooled + int(rows.success.sum())

    def adversarial(self) -> Tensor:
        if self._images is not None:
            self._images = [torch.cat(self._images)] if len(self._images) > 1 else self._images
            return self._images[0]
        assert self._folder is not None
        images = self._source.images(0, len(self._source))[torch.cat(self._places)]
        for place, row in enumerate(self._folder.rows()):
            if row["adversarial"]:
                images[place] = read_png(self._folder.file(row["adversarial"]))
        return images
