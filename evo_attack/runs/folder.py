"""The run folder: claimed before any query, and filled as units finish."""

import csv
import json
import platform
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evo_attack.errors import InputError, listed

FORMAT = 1
CHECKPOINTS = "checkpoint"
WITNESS = "witness"
_LOCK = ".lock"
RESUME_ADVICE = "To go on from here, run the same command with --out"
_HARMLESS = {_LOCK, "run.json.partial", ".DS_Store", "Thumbs.db"}
_LIBRARIES = ("evo-attack", "torch", "torchvision", "deap", "numpy", "pillow")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class RunFolder:
    """A folder with a `run.json`, a `results.csv` and pictures."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.begun = False

    def record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / "run.json").read_text(encoding="utf-8"))
            written_as = record["format"]
        except FileNotFoundError:
            raise InputError(f"{self.path} is not a run folder: it has no run.json.") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is not a run folder: {error}") from error
        if written_as != FORMAT:
            raise InputError(
                f"{self.path} has format {written_as}, and this release reads {FORMAT}. Upgrade it."
            )
        return record

    def rows(self, name: str = "results.csv") -> list[dict[str, str]]:
        with self.file(name).open(encoding="utf-8-sig", newline="") as file:
            return [
                {column: cell.removeprefix("'") for column, cell in row.items()}
                for row in csv.DictReader(file)
            ]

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

    def append_rows(self, rows: Iterable[Mapping[str, object]], name: str = "results.csv") -> None:
        # The byte order mark makes spreadsheets read the names as UTF-8.
        with self.file(name).open("a", encoding="utf-8-sig", errors="replace", newline="") as file:
            writer, is_new = csv.writer(file), file.tell() == 0
            for row in rows:
                if is_new:
                    writer.writerow(row.keys())
                    is_new = False
                writer.writerow(map(_never_a_formula, row.values()))

    def write_rows(self, rows: Iterable[Mapping[str, object]], name: str = "results.csv") -> None:
        self.file(name).unlink(missing_ok=True)
        self.append_rows(rows, name)

    def begin(self, **identity: dict[str, Any]) -> None:
        """Record what decides the run's result, or check that a resumed run still has it."""
        identity = json.loads(_as_json(identity))
        earlier = self.record().get("identity", identity)
        differences = [
            f"{part} {key} was {was.get(key)!r} and is now {identity.get(part, {}).get(key)!r}"
            for part, was in earlier.items()
            for key in was | identity.get(part, {})
            if was.get(key) != identity.get(part, {}).get(key)
        ]
        if differences:
            raise InputError(
                f"{self.path} holds another run, and is never overwritten: {listed(differences)}."
            )
        self.update(identity=identity, state="running")
        self.begun = True

    def update(self, **changes: Any) -> None:
        self._write_record(self.record() | changes)

    def _write_record(self, record: dict[str, Any]) -> None:
        draft = self.path / "run.json.partial"
        draft.write_text(_as_json(record), encoding="utf-8")
        draft.replace(self.path / "run.json")

    def _contents(self) -> set[str]:
        return {entry.name for entry in self.path.iterdir()} - _HARMLESS


@contextmanager
def run_folder(path: str | Path | None, kind: str) -> Iterator[RunFolder | None]:
    """Hold a folder that is empty, or has a run of this kind that `begin` may resume.

    A run that fails before it has written anything leaves nothing behind.
    """
    if path is None:
        yield None
        return
    folder = RunFolder(path)
    existed = folder.path.exists()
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
                        saved.discard(WITNESS)  # put right, it will be another run
                    if folder._contents() <= {"run.json", CHECKPOINTS} and not saved:
                        shutil.rmtree(folder.file(CHECKPOINTS), ignore_errors=True)
                        (folder.path / "run.json").unlink()
                    elif folder.begun:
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
