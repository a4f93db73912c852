"""What the answers showed each search. Whether its failure means anything follows from this."""

import torch
from torch import Tensor

NEAREST_KEPT = 8
_MOST_UNTALLIED = 64
_NEVER = 2**62


class Evidence:
    """Facts per row. Answers are tallied many generations at a time, which is far cheaper.

    Attributes:
        candidates: How many were answered.
        informative: How many of those answers differed from the last by more than `resolution`.
        informed_in: The generation of the first such answer, or of the first gradient.
        last_in: The generation of the last candidate.
        headway: Whether some candidate came nearer to the goal than the original.
        saw_gradient: Whether some gradient was not zero.
        saw_invalid: Whether some answer was NaN or infinite.
        fooled_once: Whether a candidate within the bound fooled the model, confirmed or not.
        tried_within: Whether some candidate lay within the threat. Unless watched, it is assumed.
        tied: Whether some answer could not tell if its candidate fooled the model.
        excess: For a search by labels, its least change that fooled as a multiple of the bound.
            `excess_halfway` is what that was at half of the budget.
        cut_short: Whether the method gave up before its end.
    """

    def __init__(self, clean: Tensor, resolution: Tensor) -> None:
        """`clean` is each original's margin, and `resolution` the most that is mere noise."""
        self._clean, self._last, self._resolution = clean, clean, resolution
        self.generation = 0
        self.candidates, self.informative, self.last_in = torch.zeros(
            (3, len(clean)), dtype=torch.int64, device=clean.device
        )
        self.informed_in = self.last_in + _NEVER
        self.headway, self.saw_gradient, self.saw_invalid, self.fooled_once, self.cut_short = (
            torch.zeros((5, len(clean)), dtype=torch.bool, device=clean.device)
        )
        self.tied = torch.zeros_like(self.headway)
        self.excess = torch.full_like(clean, torch.nan, dtype=torch.float32)
        self.excess_halfway = torch.full_like(self.excess, torch.inf)
        self.tried_within = torch.ones_like(self.headway)
        self._answers: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        self._nearest: list[tuple[Tensor, Tensor, Tensor]] = []

    def add_answers(self, rows: Tensor, margins: Tensor, valid: Tensor) -> None:
        self._answers.append((rows, margins, valid, torch.full_like(rows, self.generation)))
        if len(self._answers) == _MOST_UNTALLIED:
            self.tally()

    def add_gradients(self, rows: Tensor, steep: Tensor) -> None:
        self.saw_gradient.index_add_(0, rows, steep)
        generations = torch.where(steep, self.generation, _NEVER)
        self.informed_in.scatter_reduce_(0, rows, generations, "amin")

    def add_preparation(self, steep: bool) -> None:
        """The searching was done beforehand on other images, with gradients that were `steep`."""
        self.saw_gradient.fill_(steep)
        self.headway.fill_(steep)
        self.informed_in.fill_(-1 if steep else _NEVER)

    def add_misses(self, margins: Tensor, images: Tensor, outputs: Tensor) -> None:
        """Keep the nearest of these candidates. Those that are no miss come as minus infinity."""
        margin, at = margins.max(0, keepdim=True)
        self._nearest.append((margin, images.index_select(0, at), outputs.index_select(0, at)))

    def nearest(self) -> tuple[Tensor, Tensor] | None:
        """The images that missed most narrowly, the latest of a tie, and the model's outputs."""
        self.tally()
        return self._nearest[0][1:] if self._nearest else None

    def tally(self) -> None:
        if self._nearest:
            misses = [torch.cat(parts) for parts in zip(*reversed(self._nearest), strict=True)]
            kept = misses[0].sort(descending=True, stable=True).indices[:NEAREST_KEPT]
            self._nearest = [(misses[0][kept], misses[1][kept], misses[2][kept])]
        if not self._answers:
            return
        rows, margins, valid, generations = map(torch.cat, zip(*self._answers, strict=True))
        self._answers = []
        self.saw_invalid.index_add_(0, rows, ~valid)
        self.last_in.scatter_reduce_(0, rows, generations, "amax")
        rows, order = rows.sort(stable=True)
        margins, generations = margins[order].to(self._last.dtype), generations[order]
        counts = torch.zeros_like(self.candidates).index_add_(0, rows, torch.ones_like(rows))
        ends = counts.cumsum(0)
        opens_row = torch.arange(len(rows), device=rows.device) == (ends - counts)[rows]
        before = self._last[rows].where(opens_row, margins.roll(1))
        moved = (margins - before).abs() > self._resolution[rows]
        self._last = margins[(ends - 1).clamp(min=0)].where(counts > 0, self._last)
        self.candidates += counts
        self.informative.index_add_(0, rows, moved.long())
        self.informed_in.scatter_reduce_(0, rows, generations.where(moved, _NEVER), "amin")
        self.headway.index_add_(0, rows, margins > (self._clean + self._resolution)[rows])


class BestAnswers:
    """Per row, the `scores` that have come nearest to fooling the model; the latest of a tie."""

    def __init__(self, clean: Tensor, margins: Tensor) -> None:
        self.scores, self._margins = clean, margins

    def add(self, rows: Tensor, scores: Tensor, margins: Tensor) -> None:
        self._margins = self._margins.scatter_reduce(0, rows, margins, "amax")
        places = torch.arange(len(rows), device=rows.device)
        latest = torch.full_like(self._margins, -1, dtype=torch.int64)
        latest.scatter_reduce_(0, rows, places.where(margins == self._margins[rows], -1), "amax")
        self.scores = scores[latest].where(latest[:, None] >= 0, self.scores)
