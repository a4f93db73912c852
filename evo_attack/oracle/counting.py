"""The only door from a search to the model: it counts, caps and batches every query."""

from collections import Counter
from collections.abc import Callable, Sequence
from threading import Lock

import torch
from torch import Tensor

from evo_attack.data.image_format import Shape
from evo_attack.data.jpeg import Jpeg
from evo_attack.errors import (
    EndsCall,
    ModelError,
    NoHead,
    QueriesExhausted,
    UnlistedClasses,
    is_out_of_memory,
)
from evo_attack.models.devices import batch_size_for, default_batch_size
from evo_attack.models.session import Session
from evo_attack.oracle.answers import Answers, OutputKind, as_they_are, discrepancy
from evo_attack.oracle.condensing import FEW_CLASSES, TOP, condensed, expanded
from evo_attack.oracle.statistics import LOST, QueryStats, Recorder
from evo_attack.settings import Access, EngineSettings, classes_shown

UNLIMITED = 2**62
MOST_GROWTH = 8
MOST_SCORES_AT_ONCE = 2**24
MOST_JOURNALLED = 2**14
"""Numbers per answer. Larger ones, such as a segmentation's, would soon fill a disk."""
Score = Callable[[Tensor], Tensor]
Through = Callable[[Score, Tensor, int], Tensor]
"""Takes the call to the model, a batch and its offset, and returns the batch's outputs."""


class Oracle:
    """Asks the model on behalf of many searches at once. A search is known by its row.

    Its counts and what it knows of the model change only through its own methods.
    """

    def __init__(
        self,
        session: Session,
        shape: Shape,
        engine: EngineSettings,
        *,
        access: Access = "scores",
        max_queries: int | None = None,
        recorder: Recorder | None = None,
        earlier: QueryStats | None = None,
        reads_classes: bool = True,
        classes_needed: int | None = TOP,
    ) -> None:
        """The last two are a criterion's: whether outputs are class scores, and how many count."""
        if reads_classes and not session.model.has_head:
            raise NoHead(
                f"{session.model.name} has no classifier on top, so its outputs are features. Give "
                "it trained weights (weights= or --weights), or a criterion for features."
            )
        self.reads_classes = reads_classes
        self._top = max(classes_needed, classes_shown(access) or 0) | 1 if classes_needed else 0
        self._session, self.access, self._max_queries = session, access, max_queries
        self._may_leave_device, self._as_given = engine.device is None, False
        self.device, self.shape = session.device, shape
        self._fewest, self._resending = session.model.batch_limits[0], Lock()
        self._recorder, earlier = recorder or Recorder(), earlier or QueryStats()
        self._first_batch_size = batch_size_for(session.model, shape, self.device, engine)
        self._batch_may_grow = engine.batch_size is None
        self._kind = OutputKind(session.model.outputs, earlier.outputs)
        self._columns, self._varies = earlier.columns, earlier.varies
        self._graded, self._output_shape = earlier.graded, earlier.shape
        self._sent = max(earlier.sent, self._recorder.sent)
        self._overhead = Counter(earlier.overhead)
        self._overhead[LOST] += self._sent - earlier.sent  # until `replay` brings them back
        self.open(0, 0)

    def open(self, searches: int, budget: int, carried: Tensor | None = None) -> None:
        """Start counting for new searches, those in `carried` with their clean query spent."""
        self._budget = budget
        self._spent = torch.zeros(searches, dtype=torch.int64, device=self.device)
        if carried is not None:
            self._spent += carried

    def note_repeat(self, differs: Tensor) -> None:
        """Told, for images asked about again, where arithmetic cannot explain the difference."""
        self._varies |= bool(differs.any())

    def note_grades(self, answers: Answers) -> None:
        self._graded = self._graded or not answers.are_labels

    @property
    def budget(self) -> int:
        """Of each open search."""
        return self._budget

    @property
    def batch_size(self) -> int:
        """The most images in a call, by what the calls so far have shown."""
        session, first = self._session, self._first_batch_size
        roomy = min(session.roomy_batch * self._batch_may_grow, MOST_GROWTH * first)
        limits = session.model.batch_limits[1], session.most_that_fit
        return min([max(first, roomy), *filter(None, limits)])

    @property
    def spent(self) -> Tensor:
        """(searches,) the answers that each open search has used."""
        return self._spent

    @property
    def sent(self) -> int:
        """All the images that the model has received."""
        return self._sent

    @property
    def varies(self) -> bool:
        """Whether the model has given different answers to one image."""
        return self._varies

    @property
    def graded(self) -> bool:
        """Whether the model has shown more than a label."""
        return self._graded

    @property
    def columns(self) -> int | None:
        """How many numbers an answer has; None before the first."""
        return self._columns

    @property
    def output_shape(self) -> Sequence[int] | None:
        """Of one image's outputs, if they are no class scores. They are passed on as one row."""
        return self._output_shape

    @property
    def output_kind(self) -> str:
        return self._kind.name

    @property
    def classes(self) -> int:
        """How many classes the model has; known after its first answer."""
        return max(self._columns or 0, 2)

    @property
    def answered(self) -> int:
        """The sum of `spent` over the whole run, known without waiting for the device."""
        return self._sent - self._overhead.total()

    def stats(self) -> QueryStats:
        kind = self.output_kind if self._columns else None
        return QueryStats(
            self._sent,
            dict(+self._overhead),
            kind,
            self._columns,
            self._varies,
            self._graded,
            self._output_shape,
            batch_size=self.batch_size,
        )

    @property
    def jpeg(self) -> Jpeg | None:
        """How images are compressed on their way to the model, if they are."""
        return self._session.model.jpeg

    @property
    def rounding(self) -> float:
        return self._session.rounding

    @property
    def left_in_run(self) -> int:
        """The answers that `max_queries` still allows, those that were paid for earlier too."""
        return self._unsent + self._recorder.pending

    @property
    def _unsent(self) -> int:
        return UNLIMITED if self._max_queries is None else max(self._max_queries - self._sent, 0)

    @property
    def left_in_budget(self) -> int:
        """For a run that is one search."""
        return min(self._budget - self.answered, self.left_in_run)

    @property
    def chunk_size(self) -> int:
        """How many candidates to render and ask about at a time. It ignores `batch_size`."""
        batch = default_batch_size(self.shape, self.device)
        fitting = max(1, MOST_SCORES_AT_ONCE // self.classes)
        return min(batch * (32 if self.device.type == "cpu" else 4), fitting)

    def remaining(self, rows: Tensor) -> Tensor:
        return self._budget - self._spent[rows]

    def grant(self, rows: Tensor, wanted: Tensor, reserve: int = 0) -> Tensor:
        """Which of the (rows, offspring) wanted queries fit, keeping `reserve` for each row."""
        if wanted.numel() == 0:
            return wanted
        granted = wanted & (wanted.cumsum(1) <= self._budget - reserve - self._spent[rows, None])
        if self._max_queries is not None:
            # A row that gets no query needs no reserve, so the last queries are not stranded.
            left = self.left_in_run
            allowed = max(left - reserve * len(rows), left // (1 + reserve))
            in_turn = granted.T.flatten().cumsum(0).view(-1, len(rows)).T
            granted &= in_turn <= allowed
        return granted

    def ask(
        self, images: Tensor, rows: Tensor | None = None, *, focus: Tensor | None = None
    ) -> Answers:
        """What the searches of `rows` may see of the model's answers to these images."""
        return self.read(self.outputs(images, rows, focus=focus))

    def ask_again(self, images: Tensor, rows: Tensor | None, focus: Tensor | None) -> Tensor:
        """The outputs as a user would get them: uncompiled, and one at a time if they vary."""
        self._as_given = True
        try:
            return self.outputs(images, rows, focus=focus, alone=self._varies)
        finally:
            self._as_given = False

    def read(self, outputs: Tensor) -> Answers:
        return self.read_whole(outputs).limited(self.access)

    def read_whole(self, outputs: Tensor) -> Answers:
        return self._kind.read(outputs) if self.reads_classes else as_they_are(outputs)

    def discrepancy(self, first: Tensor, second: Tensor, unit: float) -> Tensor:
        """(N,) how far two outputs for the same images lie apart, in proportion to their size."""
        if self.reads_classes:
            return discrepancy(first, second, unit)
        first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
        return (first - second).abs().amax(1) / (unit + first.abs().amax(1))

    def outputs(
        self,
        images: Tensor,
        rows: Tensor | None = None,
        through: Through | None = None,
        *,
        focus: Tensor | None = None,
        alone: bool = False,
    ) -> Tensor:
        """The model's own numbers for uint8 images, each charged to the search in `rows`.

        Without `rows`, all are charged to the first search. With a `focus`, the one class per
        image that matters beside the top ones, wide answers are condensed. Images that go `alone`
        get a call each.
        """
        before = self.answered
        try:
            # What a model caches in inference mode could never take part in a gradient again.
            with torch.inference_mode(False), torch.no_grad():
                if known := self._recorder.replay(images, focus):
                    outputs = self._completed(known, images, focus, alone)
                else:
                    outputs = self._fresh(images, through, focus, alone)
        except (QueriesExhausted, ModelError) as error:
            cause = "a failed call" if isinstance(error, ModelError) else "cut off by max_queries"
            self._overhead += Counter({cause: self.answered - before})
            raise
        if rows is None:
            self._spent[0] += len(images)
        else:
            self._spent.index_add_(0, rows, torch.ones_like(rows))
        self._kind.observe(outputs)
        return outputs

    def _fresh(
        self, images: Tensor, through: Through | None, focus: Tensor | None, alone: bool
    ) -> Tensor:
        parts: list[Tensor] = []
        done, batches = 0, self._session.batches_per_call
        while done < len(images):
            wanted = 1 if alone else min(self.batch_size * batches, len(images) - done)
            for size in self._session.pieces(wanted):
                some = slice(done, done + size)
                own = focus if focus is None else focus[some]
                if (part := self._send(images[some], done, through, own)) is None:
                    break
                parts.append(part)
                done += size
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _completed(
        self, known: list[tuple[Tensor, Tensor]], images: Tensor, focus: Tensor | None, alone: bool
    ) -> Tensor:
        """The answers that were paid for earlier, with fresh ones for the other images."""
        places, parts = [own for own, _ in known], []
        for _, kept in known:
            self._overhead[LOST] -= len(kept)
            kept = self._as_rows(kept.to(self.device))
            self._columns = self._columns or kept.shape[1]
            whole = kept.shape[1] == self._columns
            parts.append(kept if whole else expanded(kept, self._columns, self._top))
        every = torch.arange(len(images), device="cpu")
        if len(others := every[~torch.isin(every, torch.cat(places))]):
            places.append(others)
            focus = focus if focus is None else focus[others]
            parts.append(self._fresh(images[others], None, focus, alone))
        return torch.cat(parts)[torch.cat(places).argsort()]

    def aside(self, images: Tensor, cause: str) -> Tensor:
        """The model's numbers for images that belong to no search, counted as overhead."""
        outputs = self.outputs(images, focus=self._spent.new_zeros(len(images)))
        self._spent[0] -= len(images)
        self._overhead[cause] += len(images)
        return outputs

    def write_off(self, cause: str) -> None:
        """Count all answers so far as overhead: they belong to no search."""
        self._overhead[cause] += self.answered

    def _score(self, batch: Tensor) -> Tensor:
        count = len(batch)
        if padding := self._padding(count):
            batch = torch.cat([batch, batch[-1:].expand(padding, -1, -1, -1)])
        session = self._session
        score = session.uncompiled_scores if self._as_given and session.compiles else session.scores
        try:
            return score(batch, self.batch_size, self._resend, self.reads_classes)[:count]
        except EndsCall as error:
            self._take_back(error.unsent, padding)
            raise

    def _take_back(self, unsent: int, padding: int) -> None:
        """The images that a failed call never sent. Its padding was to go last."""
        with self._resending:
            self._sent -= unsent
            self._overhead["padding"] -= min(padding, unsent)
            self._recorder.count(self._sent)

    def _padding(self, count: int) -> int:
        return max(0, self._fewest - 1 - (count - 1) % self.batch_size)

    def _resend(self, count: int, cause: str) -> None:
        with self._resending:
            if count > self._unsent:
                raise QueriesExhausted
            self._sent += count
            self._overhead[cause] += count
            self._recorder.count(self._sent)

    def _send(
        self, batch: Tensor, start: int, through: Through | None, focus: Tensor | None
    ) -> Tensor | None:
        """One call to the model. None if it failed in a way that has now been put right."""
        count, answered = len(batch), self.answered
        padding = self._padding(count)
        if count + padding > self._unsent:
            raise QueriesExhausted
        if padding:
            self._overhead["padding"] += padding
        self._sent += count + padding
        self._recorder.count(self._sent)
        try:
            outputs = through(self._score, batch, start) if through else self._score(batch)
        except UnlistedClasses as error:
            error.sent += self._sent - count - padding
            raise
        except (ModelError, torch.OutOfMemoryError) as error:
            cause = self._recover(error, count)
            self._overhead[cause] += self.answered - answered
            return None
        kept: Tensor | None = outputs
        outputs = self._as_rows(outputs)
        if self._columns not in (None, outputs.shape[1]):
            raise ModelError(f"The model gave {self._columns} scores, then {outputs.shape[1]}.")
        self._columns = outputs.shape[1]
        if focus is not None and self._top and self._columns > max(FEW_CLASSES, 2 * self._top + 3):
            kept = condensed(outputs, focus, self._top)
            outputs = expanded(kept, self._columns, self._top)
        elif not self.reads_classes and self._columns > MOST_JOURNALLED:
            kept = None
        self._recorder.record(batch, focus, outputs, kept)
        return outputs

    def _as_rows(self, outputs: Tensor) -> Tensor:
        if self.reads_classes:
            return outputs
        self._output_shape = list(outputs.shape[1:])
        return outputs.reshape(len(outputs), -1)

    def _recover(self, error: Exception, count: int) -> str:
        """Shrink the batch or drop an optimisation and name the cause, or else raise the error."""
        cause: str | None
        if self._session.model.remote:
            cause = None
        elif is_out_of_memory(error):
            cause = "out of memory" if min(count, self.batch_size) > self._fewest else None
            self._session.most_that_fit = max(self._fewest, min(count, self.batch_size) // 2)
        elif self._session.roomy_batch and count > self._first_batch_size:
            cause, self._session.roomy_batch = "larger batch refused", 0
        else:
            cause = self._session.fall_back(error, self._may_leave_device)
        if cause is None:
            raise error
        return cause
