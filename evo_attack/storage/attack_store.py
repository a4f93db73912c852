"""Where an attack's finished units go: into memory, and into the run folder if there is one."""

import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from itertools import count, zip_longest
from typing import Any

import torch
from deap.tools import Logbook
from torch import Tensor

from evo_attack.data.classes import Classes
from evo_attack.data.pictures import read_picture
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, ModelError
from evo_attack.evolve.shrinking import no_trail
from evo_attack.methods.base import Method
from evo_attack.models.description import Description
from evo_attack.oracle.statistics import QueryStats
from evo_attack.results import verdicts
from evo_attack.results.attack import Rows, Status
from evo_attack.storage.checkpoints import Checkpoint, State
from evo_attack.storage.folder import PROBES, RunFolder, replace_file, table_bytes
from evo_attack.storage.journal import counter_of, sent_by_unfinished_jobs
from evo_attack.storage.probes import Probes, load_probes, save_probes
from evo_attack.storage.tables import PICTURES, append_to_table, table_rows


@dataclass(frozen=True)
class Accuracy:
    """Of the labelled images so far, and the warning if that has looked like chance."""

    correct: int = 0
    answered: int = 0
    warning: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class FinishedUnit(Rows):
    """With its uint8 images on the CPU. A unit that has a `failure` may lack rows.

    Attributes:
        files: For each row, any file that its success already is: a JPEG that was sent, or the
            picture from before a top-up.
        unlisted: By row, the name of a predicted class that the model's list lacks.
    """

    adversarial: Tensor
    files: list[bytes | None]
    unlisted: dict[int, str]
    history: Logbook
    probes: dict[str, Probes]
    stats: QueryStats
    accuracy: Accuracy
    failure: ModelError | None


class AttackStore:
    """`classes` are the model's, and then any that only its successes have named."""

    def __init__(self, source: ImageSource, model: Description, folder: RunFolder | None) -> None:
        self._source, self.classes, self._folder = source, model.classes, folder
        self._suffix = "jpg" if model.jpeg else "png"
        self.units = self.fooled = self._table_bytes = self._table_checksum = 0
        self.stats, self.accuracy, self.history = QueryStats(), Accuracy(), Logbook()
        self.parts: list[Rows] = []
        self._images: list[Tensor] | None = [] if folder is None or source.in_memory else None
        self._table_is_outdated = False

    def load(self, units: int, method: Method, budget: int) -> None:
        """Take in those of the `units` that the folder has, and check their files."""
        if (folder := self._folder) is None:
            return
        for tensors, values in saved_units(folder):
            stats = QueryStats(**values["tally"])
            rows = restored_rows(tensors, values)
            if "first_success" not in tensors:
                rows = verdicts.of_format_1(rows, method, budget, stats.varies)
                self._table_is_outdated = True
            self._add_classes(values.get("unlisted", ()))
            folder.require_unchanged(values.get("pictures", {}))
            self._count(rows, values["history"], stats, Accuracy(**values["accuracy"]))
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
            for path in folder.file(key).glob("[0-9]" * 6 + "*.[pj][np]g"):
                if f"{key}/{path.name}" not in kept:
                    path.unlink()

    def add(self, unit: FinishedUnit, originals: Tensor) -> None:
        """A unit that failed goes into the table, but no checkpoint calls it done."""
        self._add_classes(unit.unlisted.values())
        for row, name in unit.unlisted.items():
            unit.predicted[row] = self.classes.names.index(name)
        if self._images is not None:
            self._images.append(unit.adversarial)
        if self._folder is not None:
            lines = table_rows(unit, self._source, self.classes, self._suffix)
            places, own = unit.index.unique(return_inverse=True)
            files = zip_longest(unit.files, unit.adversarial)
            successes = [file or image for file, image in files]
            # Views: with all targets, a copy would hold each image once per class.
            append_to_table(self._folder, lines, [originals[at] for at in own.tolist()], successes)
            if not unit.failure:
                # Successes have their pictures. With these, the folder alone gives `adversarial`.
                left = own[~unit.success].unique()
                kept = {"places": places[left], "images": originals[left]}
                unfooled(self._folder, self.units).save(kept, {})
                self._save(self._folder, unit, lines)
        if not unit.failure:
            self._count(Rows.joined([unit]), unit.history, unit.stats, unit.accuracy)

    def _add_classes(self, names: Iterable[str]) -> None:
        if new := [name for name in dict.fromkeys(names) if name not in self.classes.names]:
            self.classes = Classes([*self.classes.names, *new])

    def _save(self, folder: RunFolder, unit: FinishedUnit, lines: list[dict[str, Any]]) -> None:
        steady = not (self.stats.varies or unit.stats.varies)
        for name, probes in unit.probes.items():
            save_probes(folder, name, probes.after(load_probes(folder, name)[0]), steady=steady)
        with folder.file("results.csv").open("rb+") as table:
            os.fsync(table.fileno())
            table.seek(self._table_bytes)
            self._table_checksum = zlib.crc32(table.read(), self._table_checksum)
            self._table_bytes = table.tell()
        columns, values = saved_rows(unit)
        values |= {
            "history": list(unit.history),
            "unlisted": list(unit.unlisted.values()),
            "tally": asdict(unit.stats),
            "accuracy": asdict(unit.accuracy),
            "pictures": folder.checksums(_pictures_of(lines)),
            "table": (self._table_bytes, self._table_checksum),
        }
        self._checkpoint().save(columns, values)

    @property
    def rows(self) -> Rows:
        """With each image's place in the source as its `index`, and in that order."""
        return Rows.joined(self.parts).taken(self._order)

    @property
    def _order(self) -> Tensor:
        """The units of a top-up have images from between those of the earlier ones."""
        return torch.cat([part.index for part in self.parts]).argsort(stable=True)

    def close_table(self, rows: Rows) -> None:
        """Write the table again if the whole run's verdicts are not those of its units."""
        appended = Rows.joined(self.parts)
        same = rows.status == appended.status and torch.equal(rows.index, appended.index)
        if self._folder and (self._table_is_outdated or not same):
            content = table_bytes(table_rows(rows, self._source, self.classes, self._suffix))
            self._folder.update(table_checksum=zlib.crc32(content))
            replace_file(self._folder.file("results.csv"), content)

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._folder, f"unit-{self.units}")

    def _count(
        self, rows: Rows, history: Iterable[dict], stats: QueryStats, accuracy: Accuracy
    ) -> None:
        self.parts.append(rows)
        self.history += [{"unit": self.units, **line} for line in history]
        self.stats = self.stats.then(stats)
        self.accuracy = self.accuracy if self.accuracy.warning else accuracy
        self.units, self.fooled = self.units + 1, self.fooled + int(rows.success.sum())

    def adversarial(self) -> Tensor:
        if self._images is not None:
            if len(self._images) > 1:
                self._images = [torch.cat(self._images)[self._order]]
            return self._images[0]
        assert self._folder is not None
        self._folder.require_same_results(self._folder.top_ups)
        images = self._source.images(0, len(self._source))[self.rows.index]
        for place, row in enumerate(self._folder.rows()):
            if row["adversarial"]:
                images[place] = read_picture(self._folder.file(row["adversarial"]))
        return images


def saved_units(folder: RunFolder) -> Iterator[State]:
    for number in count():
        if (saved := Checkpoint(folder, f"unit-{number}").load()) is None:
            return
        yield saved


def saved_rows(rows: Rows) -> State:
    columns = {column.name: getattr(rows, column.name) for column in fields(Rows)}
    columns["trail"] = torch.cat(rows.trail)
    columns["trail_lengths"] = rows.index.new_tensor(list(map(len, rows.trail)))
    return columns, {name: columns.pop(name) for name in ("status", "detail")}


def restored_rows(tensors: dict[str, Tensor], values: dict[str, Any]) -> Rows:
    columns: dict[str, Any] = {"first_success": tensors["queries"], **tensors}
    columns.update(trail=trail_of(tensors), detail=values["detail"])
    columns["status"] = list(map(Status, values["status"]))
    return Rows(**{column.name: columns[column.name] for column in fields(Rows)})


def trail_of(saved: dict[str, Tensor]) -> list[Tensor]:
    """From a unit's checkpoint. An older one has only the final distances."""
    if "trail" not in saved:
        return no_trail(len(saved["index"]))
    return list(saved["trail"].split(saved["trail_lengths"].tolist()))


def unfooled(folder: RunFolder, unit: int) -> Checkpoint:
    return Checkpoint(folder, f"unfooled-{unit}")


def sent_so_far(folder: RunFolder) -> int:
    """All the images that an attack's or a fooling run's folder has paid for, finished or not."""
    sent = sum(values["tally"]["sent"] for _, values in saved_units(folder))
    sent += sent_by_unfinished_jobs(folder)
    if snapshot := Checkpoint(folder).load():
        sent = max(sent, snapshot[1]["tally"]["sent"])
    return sent + load_probes(folder, PROBES)[1].get("spent", 0)


def _pictures_of(lines: Iterable[dict[str, Any]]) -> list[str]:
    return [line[key] for line in lines for key in PICTURES if line[key]]
