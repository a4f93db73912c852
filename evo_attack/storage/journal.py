"""The answers that an unfinished piece of work has paid for.

A seed fixes every search, so replaying its answers brings it back to where it was, whatever state
it keeps. That holds for a user's own operators too.
"""

import warnings
import zlib
from pathlib import Path

import torch
from torch import Tensor

from evo_attack.errors import EvoAttackWarning
from evo_attack.oracle.statistics import Recorder
from evo_attack.storage.checkpoints import Checkpoint, Damaged
from evo_attack.storage.folder import CHECKPOINTS, PROBES, RunFolder
from evo_attack.storage.probes import LATEST, Probes, save_probes

MOST_BYTES_UNSAVED = 2**26
MOST_FRESH = 32
"""Then they are joined: each small tensor keeps a freed batch's memory from being used again."""
Part = tuple[Tensor, Tensor]
"""Some images' sums, and their outputs."""


class Journal(Recorder):
    """Segments of answers, each named for its place in the stream, and a count of images sent."""

    _unsaved: list[Part]
    _fresh: list[Part]
    _unsaved_bytes: int

    def __init__(self, folder: RunFolder, key: str, answers: bool) -> None:
        self.folder, self.key, self.keeps_answers = folder, key, answers
        self._counter = counter_of(folder, key)
        self._counter.parent.mkdir(exist_ok=True)
        self._counter.touch()
        self.sent = _read_count(self._counter)
        self._latest: Part | None = None
        self._drop_unsaved()
        self.start_at(0)

    def start_at(self, place: int) -> None:
        """Replay from the answer after the first `place`, which a snapshot already covers."""
        self._place, self._next = place, self._segment(place)
        self._loaded: dict[str, Tensor] | None = None
        self.pending = self.bytes_recorded = 0
        try:
            while saved := self._segment(place + self.pending).load():
                self.pending += len(saved[0]["sums"])
        except Damaged as error:
            message = f"{error}. The answers from there on will be asked for again."
            warnings.warn(message, EvoAttackWarning, stacklevel=1)
            self._remove_segments(start=place + self.pending)
        self.sent = max(self.sent, place + self.pending)

    def count(self, sent: int) -> None:
        self.sent = sent
        with self._counter.open("r+b") as file:
            file.write((count := sent.to_bytes(8, "little")) + _check_bytes(count))

    def replay(self, images: Tensor) -> Tensor | None:
        if not self.pending:
            return None
        if self._loaded is None or len(self._loaded["sums"]) == 0:
            self._loaded = (self._segment(self._place).load() or ({}, {}))[0]
        count = min(len(images), len(self._loaded["sums"]))
        if not torch.equal(self._loaded["sums"][:count], _sums(images[:count]).cpu()):
            # The search has taken another path, as after an upgrade. The rest is of no use to it.
            self.pending = 0
            self._remove_segments()
            return None
        outputs = self._loaded["outputs"][:count].to(images.device)
        self._loaded = {name: values[count:] for name, values in self._loaded.items()}
        self._place, self.pending = self._place + count, self.pending - count
        self._next = self._segment(self._place)
        return outputs

    def record(self, images: Tensor, outputs: Tensor, kept: Tensor | None) -> None:
        if self._latest is None and Checkpoint(self.folder, PROBES).load() is None:
            save_probes(self.folder, PROBES, Probes.of(images[:1], outputs[:1]))
        self._latest = images, outputs
        if not self.keeps_answers or kept is None:
            return
        if any(part[1].shape[1:] != kept.shape[1:] for part in self._unsaved[:1] + self._fresh[:1]):
            self.flush()  # a segment holds either whole answers or condensed ones
        self._fresh.append((_sums(images), kept))
        self._unsaved_bytes += kept.nbytes
        self.bytes_recorded += kept.nbytes
        if len(self._fresh) == MOST_FRESH:
            self._unsaved, self._fresh = [*self._unsaved, _joined(self._fresh)], []
        if self._next.due or self._unsaved_bytes > MOST_BYTES_UNSAVED:
            self.flush()

    def save_latest_as_probes(self) -> None:
        if self._latest:
            save_probes(self.folder, LATEST, Probes.of(*self._latest))

    def flush(self) -> None:
        self.save_latest_as_probes()
        if parts := self._unsaved + self._fresh:
            sums, outputs = _joined(parts)
            self._next.save({"sums": sums, "outputs": outputs}, {})
            self._drop_unsaved()
            self._place += len(sums)
            self._next = self._segment(self._place)

    def forget(self, place: int) -> None:
        """The first `place` answers, all that there are, have been saved in another form."""
        self._drop_unsaved()
        self._remove_segments()
        self.start_at(place)

    def remove(self) -> None:
        self.forget(0)
        self._counter.unlink()

    def segments(self) -> list[Path]:
        return list(self._counter.parent.glob(f"{self.key}-answers-*.safetensors"))

    def _drop_unsaved(self) -> None:
        self._unsaved, self._fresh, self._unsaved_bytes = [], [], 0

    def _segment(self, place: int) -> Checkpoint:
        return Checkpoint(self.folder, f"{self.key}-answers-{place}")

    def _remove_segments(self, start: int = 0) -> None:
        for path in self.segments():
            if int(path.stem.rpartition("-")[2]) >= start:
                path.unlink()


def counter_of(folder: RunFolder, key: str) -> Path:
    """It exists from a job's start until its result has been saved."""
    return folder.file(f"{CHECKPOINTS}/{key}-sent")


def sent_by_unfinished_jobs(folder: RunFolder) -> int:
    return sum(map(_read_count, folder.file(CHECKPOINTS).glob("*-sent")))


def _read_count(counter: Path) -> int:
    content = counter.read_bytes()
    if len(content) > 8 and content[8:] != _check_bytes(content[:8]):  # format 1 had none
        raise Damaged(f"The count of queries in {counter} is damaged.")
    return int.from_bytes(content[:8], "little")


def _check_bytes(count: bytes) -> bytes:
    return zlib.crc32(count).to_bytes(4, "little")


def _joined(parts: list[Part]) -> Part:
    sums, outputs = zip(*parts, strict=True)
    return torch.cat(sums), torch.cat(outputs)


def _sums(images: Tensor) -> Tensor:
    return images.flatten(1).sum(1, dtype=torch.int32)


def recorder_for(folder: RunFolder | None, key: str, answers: bool = True) -> Recorder:
    """Work that needs gradients cannot be replayed from `answers`, and keeps only its count."""
    return Journal(folder, key, answers) if folder else Recorder()
