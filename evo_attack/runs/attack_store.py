"""Where an attack's finished units go: into memory, and into the run folder if there is one."""

import os
import zlib
from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from itertools import count, takewhile
from typing import Any

import torch
from deap.tools import Logbook
from torch import Tensor

from evo_attack.classes import Classes
from evo_attack.data.pictures import read_png
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError
from evo_attack.methods import Method
from evo_attack.results import NONE, Rows, Status
from evo_attack.runs import verdicts
from evo_attack.runs.attack_table import PICTURES, append_to_table, table_rows
from evo_attack.runs.checkpoints import Checkpoint
from evo_attack.runs.folder import WITNESS, RunFolder, replace_file, table_bytes
from evo_attack.runs.journal import counter_of, sent_by_unfinished_jobs
from evo_attack.runs.probes import NEAREST, SUCCESSES, load_probes, save_probes
from evo_attack.runs.unit_job import Accuracy, UnitOutcome
from evo_attack.tally import Tally


class AttackStore:
    def __init__(self, source: ImageSource, classes: Classes, folder: RunFolder | None) -> None:
        self._source, self._classes, self._folder = source, classes, folder
        self.units = self.fooled = self._table_bytes = self._table_checksum = 0
        self.tally, self.accuracy, self.history = Tally(), Accuracy(), Logbook()
        self._parts: list[Rows] = []
        self._images: list[Tensor] | None = [] if folder is None or source.in_memory else None
        self._table_is_outdated = False

    def load(self, units: int, method: Method, budget: int) -> None:
        """Take in those of the `units` that the folder has, and check their files."""
        if (folder := self._folder) is None:
            return
        while saved := self._checkpoint().load():
            tensors, values = saved
            tally = Tally(**values["tally"])
            columns: dict[str, Any] = {"first_success": tensors["queries"], **tensors}
            rows = Rows(
                **columns, status=list(map(Status, values["status"])), detail=values["detail"]
            )
            if "first_success" not in tensors:
                rows = replace(rows, first_success=rows.queries.where(rows.success, NONE))
                rows = verdicts.of_format_1(rows, method, budget, tally.varies)
                self._table_is_outdated = True
            folder.require_unchanged(values.get("pictures", {}))
            self._count(rows, values["history"], tally, Accuracy(**values["accuracy"]))
            (self._table_bytes, self._table_checksum), self._images = values["table"], None
        table = folder.file("results.csv")
        content = table.read_bytes() if table.exists() else b""
        if self.units == units:
            checksums = self._table_checksum, folder.record().get("table_checksum")
        else:
            # Only a unit that was under way can have left rows that no checkpoint covers.
            under_way = counter_of(folder, f"unit-{self.units}").exists()
            if folder.finished or (len(content) > self._table_bytes and not under_way):
                raise folder.lost_checkpoint()
            content, checksums = content[: self._table_bytes], (self._table_checksum, None)
        if zlib.crc32(content) not in checksums:
            raise InputError(
                f"{table} has been edited or damaged since its run saved it, so it is left alone."
            )

    def drop_unfinished(self) -> None:
        """Remove what an interrupted unit left, before it runs again."""
        if (folder := self._folder) is None:
            return
        if (table := folder.file("results.csv")).exists():
            os.truncate(table, self._table_bytes)
        rows = folder.rows() if self._table_bytes else []
        kept = set(_pictures_of(rows))
        for key in PICTURES:
            for path in folder.file(key).glob("[0-9]" * 6 + "*.png"):
                if f"{key}/{path.name}" not in kept:
                    path.unlink()

    def add(self, outcome: UnitOutcome) -> None:
        """A unit that failed goes into the table, but no checkpoint calls it done."""
        lines = []
        for finished in outcome.finished:
            if self._images is not None:
                self._images.append(finished.adversarial)
            if self._folder is not None:
                lines += append_to_table(self._folder, finished, self._source, self._classes)
        if outcome.finished[-1].failure:
            return
        rows = Rows.joined([finished.rows for finished in outcome.finished])
        history = [line for finished in outcome.finished for line in finished.history]
        if self._folder is not None:
            self._save_probes(outcome)
            columns = {column.name: getattr(rows, column.name) for column in fields(Rows)}
            values = {name: columns.pop(name) for name in ("status", "detail")}
            values |= {
                "history": history,
                "tally": asdict(outcome.tally),
                "accuracy": asdict(outcome.accuracy),
                "pictures": self._folder.checksums(_pictures_of(lines)),
            }
            with self._folder.file("results.csv").open("rb+") as table:
                os.fsync(table.fileno())
                table.seek(self._table_bytes)
                self._table_checksum = zlib.crc32(table.read(), self._table_checksum)
                self._table_bytes = table.tell()
            values["table"] = self._table_bytes, self._table_checksum
            self._checkpoint().save(columns, values)
        self._count(rows, history, outcome.tally, outcome.accuracy)

    @property
    def rows(self) -> Rows:
        """With each image's place in the source as its `index`."""
        return Rows.joined(self._parts)

    def close_table(self, rows: Rows) -> None:
        """Write the table again if the whole run's verdicts are not those of its units."""
        if self._folder and (self._table_is_outdated or rows.status != self.rows.status):
            content = table_bytes(table_rows(rows, self._source, self._classes))
            self._folder.update(table_checksum=zlib.crc32(content))
            replace_file(self._folder.file("results.csv"), content)

    def _save_probes(self, outcome: UnitOutcome) -> None:
        steady = not (self.tally.varies or outcome.tally.varies)
        last = outcome.finished[-1]
        for name, probes in ((NEAREST, last.nearest), (SUCCESSES, last.successes)):
            if probes and len(probes.images):
                earlier = load_probes(self._folder, name)[0]
                save_probes(self._folder, name, probes.after(earlier), steady=steady)

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._folder, f"unit-{self.units}")

    def _count(self, rows: Rows, history: list[dict], tally: Tally, accuracy: Accuracy) -> None:
        self._parts.append(rows)
        self.history += [{"unit": self.units, **line} for line in history]
        self.tally = self.tally.then(tally)
        self.accuracy = self.accuracy if self.accuracy.warning else accuracy
        self.units, self.fooled = self.units + 1, self.fooled + int(rows.success.sum())

    def adversarial(self) -> Tensor:
        if self._images is not None:
            self._images = [torch.cat(self._images)] if len(self._images) > 1 else self._images
            return self._images[0]
        assert self._folder is not None
        images = self._source.images(0, len(self._source))[self.rows.index]
        for place, row in enumerate(self._folder.rows()):
            if row["adversarial"]:
                images[place] = read_png(self._folder.file(row["adversarial"]))
        return images


def sent_so_far(folder: RunFolder) -> int:
    """All the images that an attack's folder has paid for, finished or not."""
    units = takewhile(bool, (Checkpoint(folder, f"unit-{number}").load() for number in count()))
    sent = sum(saved[1]["tally"]["sent"] for saved in units if saved)
    return sent + sent_by_unfinished_jobs(folder) + load_probes(folder, WITNESS)[1].get("spent", 0)


def _pictures_of(lines: Iterable[dict[str, Any]]) -> list[str]:
    return [line[key] for line in lines for key in PICTURES if line[key]]
