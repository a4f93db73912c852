"""What a model's numbers mean: logits, probabilities or log-probabilities, sound or not."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evo_attack.settings import Access, Outputs

_LEAST_PROBABILITY = torch.finfo(torch.float32).tiny
ABSENT = float(torch.tensor(_LEAST_PROBABILITY).log())
"""The score of a class whose probability is zero or hidden."""


@dataclass(frozen=True)
class Answers:
    """A batch of answers on one scale, whatever the model returns.

    Attributes:
        scores: (N, classes) finite logarithms of probabilities, up to a constant per row.
        normalised: Whether that constant is zero. Probabilities are never renormalised.
        valid: (N,) false where the model gave NaN or infinity; those rows' scores are zero.
    """

    scores: Tensor
    normalised: bool
    valid: Tensor

    def __getitem__(self, rows: Tensor) -> "Answers":
        return Answers(self.scores[rows], self.normalised, self.valid[rows])

    @property
    def log_probabilities(self) -> Tensor:
        return self.scores if self.normalised else self.scores.log_softmax(1)

    @property
    def predicted(self) -> Tensor:
        """(N,) the top class, the first of a tie; -1 where the answer is not valid."""
        return self.scores.argmax(1).where(self.valid, -1)

    @property
    def confidence(self) -> Tensor:
        return self.log_probabilities.amax(1).exp().where(self.valid, torch.nan)

    def limited(self, access: Access) -> "Answers":
        """What would be left of these answers if the model told less."""
        if access == "scores":
            return self
        if access == "label":
            shown = self.scores.argmax(1, keepdim=True)
            values = torch.zeros_like(shown, dtype=self.scores.dtype)
        else:
            values, shown = self.log_probabilities.topk(min(5, self.scores.shape[1]))
        scores = torch.full_like(self.scores, ABSENT).scatter_(1, shown, values.clamp(min=ABSENT))
        return Answers(scores, True, self.valid)


class Reading:
    """Works out what kind of numbers a model returns, from all that it has returned so far.

    Outputs count as probabilities (or as their logarithms) until one row cannot be.
    """

    def __init__(self, declared: Outputs, so_far: str | None = None) -> None:
        """`so_far` is the `kind` that earlier answers have shown."""
        self._declared = declared
        self._may_be_probabilities = declared != "logits" and so_far in (None, "probabilities")
        not_ruled_out = so_far in (None, "log-probabilities")
        self._may_be_logarithms = declared != "probabilities" and not_ruled_out

    @property
    def kind(self) -> str:
        if self._may_be_probabilities:
            return "probabilities"
        return "log-probabilities" if self._may_be_logarithms else "logits"

    def observe(self, outputs: Tensor) -> None:
        """Rule out the kinds that these (N, columns) outputs contradict."""
        if self._declared == "probabilities" or self.kind == "logits":
            return
        logarithms = _look_like_probabilities(outputs.exp()) & (outputs.shape[1] > 1)
        broken = ~outputs.isfinite().all(1) & ~logarithms
        self._may_be_probabilities &= bool((_look_like_probabilities(outputs) | broken).all())
        self._may_be_logarithms &= bool((logarithms | broken).all())

    def read(self, outputs: Tensor) -> Answers:
        if outputs.shape[1] == 1:
            other = 1 - outputs if self._may_be_probabilities else torch.zeros_like(outputs)
            outputs = torch.cat([other, outputs], 1)
        if self.kind == "log-probabilities":
            # Here minus infinity is an honest zero.
            outputs = outputs.where((outputs != -torch.inf) | outputs.isinf().all(1, True), ABSENT)
        valid = outputs.abs().amax(1) < torch.inf
        if self._may_be_probabilities:
            outputs = outputs.clamp(min=_LEAST_PROBABILITY).log()
        return Answers(outputs.masked_fill(~valid[:, None], 0), self.kind != "logits", valid)


def _look_like_probabilities(outputs: Tensor) -> Tensor:
    """Per row: a distribution, perhaps rounded, or with all but its top classes set to zero."""
    in_range = ((outputs >= 0) & (outputs <= 1 + 1e-6)).all(1)
    columns = outputs.shape[1]
    if columns == 1:
        return in_range
    total, shown = outputs.sum(1), (outputs > 0).sum(1)
    rounding = 0.011 + 0.005 * shown
    complete = total >= 1 - rounding
    return in_range & (total <= 1 + rounding) & (complete | ((shown < columns) & (shown > 0)))
