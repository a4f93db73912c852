"""The answers that a piece of work has paid for, each known by its image.

A seed fixes every search, so replaying its answers brings it back to where it was, whatever state
it keeps. That holds for a user's own operators too, and for a search whose budget has been raised.
"""

import hashlib
import warnings
import zlib
from functools import cache, lru_cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from evo_attack.errors import EvoAttackWarning
from evo_attack.oracle.statistics import Recorder
from evo_attack.storage.checkpoints import Checkpoint, Damaged
from evo_attack.storage.folder import CHECKPOINTS, PROBES, RunFolder
from evo_attack.storage.probes import LATEST, Probes, save_probes

MOST_BYTES_UNSAVED = 2**26
MOST_FRESH = 32
"""Then they are joined: each small tensor keeps a freed batch's memory from being used again."""
MOST_MISSES = 4
"""After so many calls in a row that it knew nothing of, a search has taken another path."""
_FOCUS_FACTOR, _OLD_KEYS = 0x2545F4914F6CDD1D, 2**61
Part = tuple[Tensor, Tensor]
"""Some images' keys, and their outputs."""


class _Index:
    """Finds saved answers by their keys. An image that was asked twice has two, each given once."""

    def __init__(self, keys: Tensor) -> None:
        self._keys, self._places = keys.sort(stable=True)
        self._given = torch.zeros(len(keys) + 1, dtype=torch.int64, device="cpu")
        self.left = len(keys)

    def take(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Which of these keys have an answer left, and the places of those answers."""
        keys, order = keys.sort(stable=True)
        first, end = (torch.searchsorted(self._keys, keys, right=right) for right in (False, True))
        repeat = torch.arange(len(keys), device="cpu") - torch.searchsorted(keys, keys)
        slots = first + self._given[first] + repeat
        found = slots < end
        self._given.index_add_(0, first, found.long())
        self.left -= int(found.sum())
        return order[found], self._places[slots[found]]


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
        """Replay the answers after the first `place`, which a snapshot already covers."""
        keys, starts = [torch.zeros(0, dtype=torch.int64, device="cpu")], [place]
        self._by_sums: Tensor | None = None
        try:
            while saved := self._segment(starts[-1]).load():
                tensors = saved[0]
                keys.append(tensors["keys"] if "keys" in tensors else self._old_keys(tensors))
                starts.append(starts[-1] + len(keys[-1]))
        except Damaged as error:
            message = f"{error}. The answers from there on will be asked for again."
            warnings.warn(message, EvoAttackWarning, stacklevel=1)
            self._remove_segments(start=starts[-1])
        self._index, self._starts = _Index(torch.cat(keys)), torch.tensor(starts, device="cpu")
        self._outputs_from = lru_cache(4)(partial(_outputs_from, self.folder, self.key))
        self._place, self._next = starts[-1], self._segment(starts[-1])
        self.bytes_recorded = self._misses = 0
        self.sent = max(self.sent, starts[-1])

    @property
    def pending(self) -> int:
        return self._index.left if self._misses < MOST_MISSES else 0

    def count(self, sent: int) -> None:
        self.sent = sent
        write_count(self._counter, sent)

    def replay(self, images: Tensor, focus: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        if not self._index.left:
            return []
        found, places = self._index.take(self._keys_to_find(images, focus))
        self._misses = 0 if len(found) else self._misses + 1
        places += self._starts[0]
        starts = self._starts[torch.searchsorted(self._starts, places, right=True) - 1]
        parts = [(starts == start, start) for start in starts.unique().tolist()]
        return [(found[own], self._outputs_from(at)[places[own] - at]) for own, at in parts]

    def _old_keys(self, tensors: dict[str, Tensor]) -> Tensor:
        """Format 1 has only each image's sum, which is no key. So its place in the stream is."""
        before = self._by_sums if self._by_sums is not None else tensors["sums"][:0]
        self._by_sums, self._matched = torch.cat([before, tensors["sums"]]), 0
        return _OLD_KEYS + torch.arange(len(before), len(self._by_sums), device="cpu")

    def _keys_to_find(self, images: Tensor, focus: Tensor | None) -> Tensor:
        keys = _keys(images, focus).cpu()
        if self._by_sums is not None:
            sums = self._by_sums[self._matched :][: len(images)]
            if torch.equal(sums, images[: len(sums)].flatten(1).sum(1, dtype=torch.int32).cpu()):
                places = self._matched + torch.arange(len(sums), device="cpu")
                keys[: len(sums)] = _OLD_KEYS + places
                self._matched += len(sums)
            else:
                self._by_sums = None
        return keys

    def record(
        self, images: Tensor, focus: Tensor | None, outputs: Tensor, kept: Tensor | None
    ) -> None:
        if self._latest is None and Checkpoint(self.folder, PROBES).load() is None:
            save_probes(self.folder, PROBES, Probes.of(images[:1], outputs[:1]))
        self._latest = images, outputs
        if not self.keeps_answers or kept is None:
            return
        if any(part[1].shape[1:] != kept.shape[1:] for part in self._unsaved[:1] + self._fresh[:1]):
            self.flush()  # a segment holds either whole answers or condensed ones
        self._fresh.append((_keys(images, focus), kept))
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
            keys, outputs = _joined(parts)
            self._next.save({"keys": keys, "outputs": outputs}, {})
            self._drop_unsaved()
            self._place += len(keys)
            self._next = self._segment(self._place)

    def forget(self, place: int) -> None:
        """The first `place` answers, all that there are, have been saved in another form."""
        self._drop_unsaved()
        self._remove_segments()
        self.start_at(place)

    def close(self, keep_answers: bool = False) -> None:
        if not keep_answers:
            self.forget(0)
        self._counter.unlink()

    def segments(self) -> list[Path]:
        return list(self._counter.parent.glob(f"{self.key}-answers-*.safetensors"))

    def _drop_unsaved(self) -> None:
        self._unsaved, self._fresh, self._unsaved_bytes = [], [], 0

    def _segment(self, place: int) -> Checkpoint:
        return _segment(self.folder, self.key, place)

    def _remove_segments(self, start: int = 0) -> None:
        for path in self.segments():
            if int(path.stem.rpartition("-")[2]) >= start:
                path.unlink()


def _segment(folder: RunFolder, key: str, place: int) -> Checkpoint:
    return Checkpoint(folder, f"{key}-answers-{place}")


def _outputs_from(folder: RunFolder, key: str, place: int) -> Tensor:
    if (saved := _segment(folder, key, place).load()) is None:
        raise folder.lost_checkpoint()
    return saved[0]["outputs"]


def counter_of(folder: RunFolder, key: str) -> Path:
    """It exists from a job's start until its result has been saved."""
    return folder.file(f"{CHECKPOINTS}/{key}-sent")


def sent_by_job(folder: RunFolder, key: str) -> int:
    return _read_count(counter) if (counter := counter_of(folder, key)).exists() else 0


def sent_by_unfinished_jobs(folder: RunFolder) -> int:
    return sum(map(_read_count, folder.file(CHECKPOINTS).glob("*-sent")))


def write_count(counter: Path, sent: int) -> None:
    with counter.open("r+b") as file:
        file.write((count := sent.to_bytes(8, "little")) + _check_bytes(count))


def _read_count(counter: Path) -> int:
    content = counter.read_bytes()
    if len(content) > 8 and content[8:] != _check_bytes(content[:8]):  # format 1 had none
        raise Damaged(f"The count of queries in {counter} is damaged.")
    return int.from_bytes(content[:8], "little")


def _check_bytes(count: bytes) -> bytes:
    return zlib.crc32(count).to_bytes(4, "little")


def _joined(parts: list[Part]) -> Part:
    keys, outputs = zip(*parts, strict=True)
    return torch.cat(keys), torch.cat(outputs)


def _keys(images: Tensor, focus: Tensor | None) -> Tensor:
    """A 64-bit hash of each uint8 image, and of the class that its answer is condensed around."""
    levels = images.flatten(1)
    if (spare := -levels.shape[1] % 4) or levels.storage_offset() % 4:
        levels = F.pad(levels, (0, spare))
    words = levels.contiguous().view(-1).view(torch.int32).view(len(levels), -1)
    keys = (words * _factors(words.shape[1], words.device)).sum(1)
    return keys if focus is None else keys.add_(focus + 2, alpha=_FOCUS_FACTOR)


@cache
def _factors(count: int, device: torch.device) -> Tensor:
    """Odd, and the same in every release, which a library's generator would not promise."""
    stream = bytearray(hashlib.shake_128(b"journal").digest(8 * count))
    return (torch.frombuffer(stream, dtype=torch.int64) | 1).to(device)


def recorder_for(folder: RunFolder | None, key: str, answers: bool = True) -> Recorder:
    """Work that needs gradients cannot be replayed from `answers`, and keeps only its count."""
    return Journal(folder, key, answers) if folder else Recorder()
