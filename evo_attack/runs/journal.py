"""The answers that an unfinished piece of work has paid for.

A seed fixes every search, so replaying its answers brings it back to where it was, whatever state
it keeps. That holds for a user's own operators too.
"""

from pathlib import Path

import torch
from torch import Tensor

from evo_attack.recorder import Recorder
from evo_attack.runs.checkpoints import Checkpoint
from evo_attack.runs.folder import CHECKPOINTS, WITNESS, RunFolder

MOST_BYTES_UNSAVED = 2**28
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
        self._counter = folder.new_file(f"{CHECKPOINTS}/{key}-sent")
        self.sent = (
            int.from_bytes(self._counter.read_bytes(), "little") if self._counter.exists() else 0
        )
        self._counter.touch()
        self._witnessed = False
        self._drop_unsaved()
        self.start_at(0)

    def start_at(self, place: int) -> None:
        """Replay from the answer after the first `place`, which a snapshot already covers."""
        self._place, self._next = place, self._segment(place)
        self._loaded: dict[str, Tensor] | None = None
        self.pending = 0
        while saved := self._segment(place + self.pending).load():
            self.pending += len(saved[0]["sums"])

    def count(self, sent: int) -> None:
        self.sent = sent
        with self._counter.open("r+b") as file:
            file.write(sent.to_bytes(8, "little"))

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

    def record(self, images: Tensor, outputs: Tensor) -> None:
        if not self._witnessed:
            self._witnessed = True
            witness = Checkpoint(self.folder, WITNESS)
            if witness.load() is None:
                witness.save({"image": images[:1], "outputs": outputs[:1]}, {})
        if not self.keeps_answers:
            return
        self._fresh.append((_sums(images), outputs))
        self._unsaved_bytes += outputs.nbytes
        if len(self._fresh) == MOST_FRESH:
            self._unsaved, self._fresh = [*self._unsaved, _joined(self._fresh)], []
        if self._next.due or self._unsaved_bytes > MOST_BYTES_UNSAVED:
            self.flush()

    def flush(self) -> None:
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
        return list(self._counter.parent.glob(f"{self.key}-answers-*"))

    def _drop_unsaved(self) -> None:
        self._unsaved, self._fresh, self._unsaved_bytes = [], [], 0

    def _segment(self, place: int) -> Checkpoint:
        return Checkpoint(self.folder, f"{self.key}-answers-{place}")

    def _remove_segments(self) -> None:
        for path in self.segments():
            path.unlink()


def _joined(parts: list[Part]) -> Part:
    sums, outputs = zip(*parts, strict=True)
    return torch.cat(sums), torch.cat(outputs)


def _sums(images: Tensor) -> Tensor:
    return images.flatten(1).sum(1, dtype=torch.int32)
