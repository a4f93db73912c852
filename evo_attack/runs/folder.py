"""The run folder: claimed before any query, and filled as units finish."""

import csv
import json
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from evo_attack.errors import InputError

FORMAT = 1
_LIBRARIES = ("evo-attack", "torch", "torchvision", "deap", "numpy", "pillow")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class RunFolder:
    """A folder with a `run.json`, a `results.csv` and pictures."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    def record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / "run.json").read_text(encoding="utf-8"))
            written_as = record["format"]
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

    def update(self, **changes: Any) -> None:
        draft = self.path / "run.json.partial"
        draft.write_text(_as_json(self.record() | changes), encoding="utf-8")
        draft.replace(self.path / "run.json")


@contextmanager
def new_run_folder(path: str | Path | None, kind: str) -> Iterator[RunFolder | None]:
    """Claim an empty folder. A run that fails before it has any result leaves it empty."""
    if path is None:
        yield None
        return
    folder = RunFolder(path)
    existed = folder.path.exists()
    _claim(folder.path, kind)
    try:
        yield folder
    except BaseException as error:
        with suppress(OSError):
            if [entry.name for entry in folder.path.iterdir()] != ["run.json"]:
                folder.update(state="interrupted")
            else:
                (folder.path / "run.json").unlink()
                if not existed:
                    folder.path.rmdir()
        if isinstance(error, OSError):
            raise InputError(f"Cannot write the run folder {folder.path}: {error}") from error
        raise
    folder.update(state="finished")


def file_stem(name: str) -> str:
    """A harmless part of a file name, from anybody's text."""
    return re.sub(r"[^\w-]+", "_", name)[:40]


def _claim(path: Path, kind: str) -> None:
    record = {
        "format": FORMAT,
        "kind": kind,
        "state": "running",
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **_library_versions()},
    }
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(entry.name not in (".DS_Store", "Thumbs.db") for entry in path.iterdir()):
            raise InputError(f"{path} is not empty, and is never overwritten. Choose a new folder.")
        with (path / "run.json").open("x", encoding="utf-8") as file:
            file.write(_as_json(record))
    except OSError as error:
        raise InputError(f"Cannot make the run folder {path}: {error}") from error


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
