"""The run folder: claimed before any query, and filled as units finish."""

import csv
import io
import json
import logging
import os
import platform
import re
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evo_attack.errors import InputError, listed
from evo_attack.results.base import Note
from evo_attack.storage.migration import FORMAT, completed, upgraded

CHECKPOINTS = "checkpoint"
PROBES = "witness"
"""What the files of probes are called."""
_LOCK = ".lock"
RESUME_ADVICE = "To go on from here, run the same command with --out"
_HARMLESS = {_LOCK, "run.partial", ".DS_Store", "Thumbs.db"}
_OUTCOMES = ("summary", "table_checksum", "files", "gate", "baseline", "replays")
_LIBRARIES = ("evo-attack", "torch", "torchvision", "deap", "numpy", "pillow")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class AnotherRun(InputError):
    """A folder whose results do not belong to this model, these images or these settings."""


class RunFolder:
    """A folder with a `run.json`, a `results.csv` and pictures.

    Attributes:
        finished: Whether its run had finished before this one began. Then it is only read back.
        raised: Whether its limits have been raised, and it has yet to `reopen`.
        top_ups: How often that has happened.
        on_reopening: What its record is to say from then on.
        within: The run that it is a part of, which reopens with it.
        knows_model: Whether a part has shown that the model is the same, so that no other need.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.begun = self.finished = self.raised = self.knows_model = False
        self.top_ups, self.on_reopening = 0, dict[str, Any]()
        self.within: RunFolder | None = None

    def record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / "run.json").read_text(encoding="utf-8"))
            written_as = record["format"]
        except FileNotFoundError:
            raise InputError(f"{self.path} is not a run folder: it has no run.json.") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is not a run folder: {error}") from error
        if written_as == 1:
            return completed(upgraded(record))
        if written_as != FORMAT:
            raise InputError(
                f"{self.path} has format {written_as}, and this release reads {FORMAT}. Upgrade it."
            )
        return completed(record)

    def finished_record(self) -> dict[str, Any]:
        if "summary" not in (record := self.record()) and "parts" not in record:
            raise InputError(
                f"The run in {self.path} has not finished. Run its command again to go on."
            )
        return record

    def rows(self, name: str = "results.csv") -> list[dict[str, str]]:
        with self.file(name).open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        if any(None in row or None in row.values() for row in rows):
            raise InputError(
                f"{self.file(name)} has been edited: its rows do not match its header."
            )
        return [{column: cell.removeprefix("'") for column, cell in row.items()} for row in rows]

    def file(self, relative: str) -> Path:
        """A path within the folder, whatever its tables say."""
        path = self.path / relative
        if not path.resolve().is_relative_to(self.path.resolve()):
            raise InputError(f"{relative!r} lies outside the run folder.")
        return path

    def new_file(self, relative: str) -> Path:
        path = self.file(relative)
        path.parent.mkdir(exist_ok=True)
        return path

    def append_rows(self, rows: Sequence[Mapping[str, object]]) -> None:
        """Under the columns that the table has, which may be those of an older format."""
        with self.file("results.csv").open("ab+") as file:
            file.seek(0)
            columns = next(csv.reader([file.readline().decode("utf-8-sig")]))
            file.write(table_bytes(rows, columns))

    def write_rows(self, rows: Iterable[Mapping[str, object]], name: str = "results.csv") -> None:
        replace_file(self.file(name), table_bytes(list(rows)))

    def checksums(self, names: Iterable[str]) -> dict[str, int]:
        return {name: zlib.crc32((self.path / name).read_bytes()) for name in names}

    def require_unchanged(self, checksums: Mapping[str, int]) -> None:
        now = self.checksums(name for name in checksums if self.file(name).is_file())
        if harmed := [name for name in checksums if now.get(name) != checksums[name]]:
            raise InputError(
                f"In {self.path}, files are missing or have changed since the run saved them: "
                f"{listed(harmed)}. The folder is left alone."
            )

    def require_same_results(self, top_ups: int) -> None:
        """For a result that reads its pictures only when they are asked for."""
        if self.record().get("top_ups", 0) != top_ups:
            raise InputError(
                f"The run in {self.path} has been topped up since this result, whose images it no "
                "longer holds. Use the newer result, or load_result."
            )

    def lost_checkpoint(self) -> InputError:
        return InputError(
            f"{self.path} has lost files of its {CHECKPOINTS}/ folder, without which the run "
            "cannot be read back or resumed. Its results are left alone: `evo-attack report` "
            "opens a finished run. To run again, choose a new folder."
        )

    def begin(self, raisable: Collection[str] = (), **identity: dict[str, Any]) -> None:
        """Record what decides the run's result, or check that a resumed run still has it.

        The part called `code` binds only a finished run: a model that failed may have been mended.
        The `raisable` keys are limits. If one has been raised, nothing is written until `reopen`.
        """
        self.identity, record = json.loads(_as_json(identity)), self.record()
        self.finished = "summary" in record or record["state"] == "finished"
        changes = [
            (part, key, was[key], now[key])
            for part, was in record.get("identity", {}).items()
            if (now := self.identity.get(part)) and (self.finished or part != "code")
            for key in was
            if key in now and was[key] != now[key]
        ]
        limits = [change for change in changes if change[1] in raisable]
        raised = [change for change in limits if _is_raised(*change[2:])]
        # A cap may be new or lower where it goes with a higher limit of another kind.
        allowed = raised + [change for change in limits if raised and change[1] == "max_queries"]
        if differences := [
            "the model has changed, in its code"
            if part == "code"
            else f"{part} {key} was {was!r} and is now {now!r}"
            for part, key, was, now in changes
            if (part, key, was, now) not in allowed
        ]:
            first = record.get("images", {}).get("first")
            raise AnotherRun(
                f"{self.path} holds another run, and is never overwritten: {listed(differences)}."
                + (f" That run took the first {first} images (--first {first})." if first else "")
            )
        self.raised = bool(raised)
        self.finished &= not raised
        self.top_ups = record.get("top_ups", 0) + self.raised
        if not (self.finished or self.raised):
            if "identity" in record:
                logging.getLogger("evo_attack").info("Going on with the run in %s.", self.path)
            self.update(identity=self.identity, state="running")
            self.begun = True

    def reopen(self, **changes: Any) -> None:
        """Make a run whose limits were raised an unfinished one, once it has passed every check."""
        if not self.raised:
            return
        if self.within:
            self.within.reopen()
        else:
            logging.getLogger("evo_attack").info("Topping up the run in %s.", self.path)
        record = {key: value for key, value in self.record().items() if key not in _OUTCOMES}
        record |= {"identity": self.identity, "state": "running", "top_ups": self.top_ups}
        self._write_record(record | self.on_reopening | changes)
        self.begun, self.raised = True, False

    def describe(self, **facts: Any) -> None:
        """What the run is of. A finished one keeps its record."""
        if self.raised:
            self.on_reopening |= facts
        elif not self.finished:
            self.update(**facts)

    def require_room(self, max_queries: int | None, sent: int) -> None:
        if self.raised and max_queries is not None and max_queries <= sent:
            raise AnotherRun(
                f"The run in {self.path} has sent {sent:,} queries already. To top it up, raise "
                f"max_queries above that, from {max_queries:,}."
            )

    def forget_beginning(self) -> None:
        """Of a run that has had no answer yet, and is to begin again as another."""
        shutil.rmtree(self.file(CHECKPOINTS), ignore_errors=True)
        self._write_record({k: v for k, v in self.record().items() if k != "identity"})
        self.begun = False

    def read_back(self, result: Any) -> Any:
        """A finished run's result, with the time that it first took and a note that says so."""
        seconds, notes = self.record()["summary"]["seconds"], [*result.notes, self.read_back_note()]
        result = replace(result, seconds=seconds, notes=notes)
        self.update(summary=result.summary())
        return result

    def read_back_note(self) -> Note:
        text = (
            f"Nothing was run again: this result was read back from {self.path.name}, begun on "
            f"{self.record()['started'][:10]} with the same model, images and settings."
        )
        return Note(text, "read_back")

    def update(self, **changes: Any) -> None:
        self._write_record(self.record() | changes)

    def _write_record(self, record: dict[str, Any]) -> None:
        replace_file(self.path / "run.json", _as_json(record).encode())

    def _contents(self) -> set[str]:
        return {entry.name for entry in self.path.iterdir()} - _HARMLESS


@contextmanager
def run_folder(
    path: str | Path | None, kind: str, within: RunFolder | None = None
) -> Iterator[RunFolder | None]:
    """Hold a folder that is empty, or has a run of this kind that `begin` may resume.

    A run that fails before it has written anything leaves nothing behind.
    """
    if path is None:
        yield None
        return
    folder = RunFolder(path)
    existed, folder.within = folder.path.exists(), within
    try:
        with _locked(folder, kind):
            if not (resumed := bool(folder._contents())):
                folder._write_record(_first_record(kind))
            try:
                yield folder
            except BaseException as error:
                with suppress(OSError):
                    saved = {path.stem for path in folder.file(CHECKPOINTS).glob("*.safetensors")}
                    if isinstance(error, InputError) and not resumed:
                        # Put right, it will be another run.
                        saved = {name for name in saved if not name.startswith(PROBES)}
                    if folder._contents() <= {"run.json", CHECKPOINTS} and not saved:
                        shutil.rmtree(folder.file(CHECKPOINTS), ignore_errors=True)
                        (folder.path / "run.json").unlink()
                    elif folder.begun:
                        if not isinstance(error, AnotherRun):
                            error.add_note(f"{RESUME_ADVICE} {folder.path}")
                        folder.update(state="interrupted")
                raise
            folder.update(state="finished")
    except OSError as error:
        failure = InputError(f"Cannot write the run folder {folder.path}: {error}")
        failure.__notes__ = getattr(error, "__notes__", [])
        raise failure from error
    finally:
        if not existed:
            with suppress(OSError):
                folder.path.rmdir()


def _is_raised(was: Any, now: Any) -> bool:
    """None is no limit."""
    return was is not None and (now is None or now > was)


def replace_file(path: Path, content: bytes) -> None:
    """Whatever happens, the file is either the old one or the new one."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".partial")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def table_bytes(rows: Sequence[Mapping[str, object]], continuing: Sequence[str] = ()) -> bytes:
    """A whole table, or more rows for one whose columns are `continuing`."""
    text, columns = io.StringIO(), continuing or list(rows[0])
    writer = csv.writer(text)
    if not continuing:
        text.write("\N{BYTE ORDER MARK}")  # which makes spreadsheets read the names as UTF-8
        writer.writerow(columns)
    writer.writerows([_never_a_formula(row[column]) for column in columns] for row in rows)
    return text.getvalue().encode(errors="replace")


def file_stem(name: str) -> str:
    """A harmless part of a file name, from anybody's text."""
    return re.sub(r"[^\w-]+", "_", name)[:40]


@contextmanager
def _locked(folder: RunFolder, kind: str) -> Iterator[None]:
    folder.path.mkdir(parents=True, exist_ok=True)
    contents = folder._contents()
    if contents and ("run.json" not in contents or folder.record().get("kind") != kind):
        raise InputError(
            f"{folder.path} is not empty, and is never overwritten. Choose a new folder."
        )
    try:
        lock = FileLock(folder.path / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is using {folder.path}.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                (folder.path / _LOCK).unlink()


def _first_record(kind: str) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "kind": kind,
        "state": "running",
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **_library_versions()},
    }


@cache
def _library_versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions


def _as_json(record: dict[str, Any]) -> str:
    # Settings may arrive as NumPy scalars.
    return json.dumps(record, indent=2, default=lambda value: value.item()) + "\n"


def _never_a_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
