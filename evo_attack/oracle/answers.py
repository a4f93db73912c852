"""What a model's numbers mean: logits, probabilities or log-probabilities, sound or not."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from evo_attack.data.classes import NONE
from evo_attack.settings import Access, Outputs, classes_shown

_LEAST_PROBABILITY = torch.finfo(torch.float32).tiny
ABSENT = float(torch.tensor(_LEAST_PROBABILITY).log())
"""The score of a class whose probability is zero or hidden."""
_AS_READ: dict[Outputs, Outputs] = {
    "percentages": "probabilities",
    "labels": "probabilities",
    "multi-label": "logits",
}
"""What a session has made of such outputs."""


@dataclass(frozen=True)
class Answers:
    """A batch of answers on one scale, whatever the model returns.

    Attributes:
        scores: (N, classes) finite logarithms of probabilities, up to a constant per row.
        normalised: Whether that constant is zero. Probabilities are never renormalised.
        valid: (N,) false where the model gave NaN or infinity; those rows' scores are zero.
        outputs: The model's own numbers, with nothing hidden.
        of_classes: If false, `scores` are those numbers too, and name no class.
    """

    scores: Tensor
    normalised: bool
    valid: Tensor
    outputs: Tensor
    of_classes: bool = True

    def __getitem__(self, rows: Tensor) -> Answers:
        return replace(
            self, scores=self.scores[rows], valid=self.valid[rows], outputs=self.outputs[rows]
        )

    @property
    def log_probabilities(self) -> Tensor:
        return self.scores if self.normalised else self.scores.log_softmax(1)

    @property
    def predicted(self) -> Tensor:
        """(N,) the top class, the first of a tie; NONE where the answer is not valid."""
        return self.scores.argmax(1).where(self.valid & self.of_classes, NONE)

    @property
    def confidence(self) -> Tensor:
        return self.log_probabilities.amax(1).exp().where(self.valid & self.of_classes, torch.nan)

    @property
    def shown(self) -> Tensor:
        """(N, classes) false where a class is hidden, or its probability is zero."""
        return (self.scores - ABSENT).abs() > (1e-3 if self.normalised else -1)

    @property
    def coarse(self) -> Tensor:
        """(N,) whether an answer hides some class, or has probabilities of few decimals."""
        scaled = self.outputs * 1e4
        rounded = (scaled - scaled.round()).abs() <= 3e-7 * scaled.abs()
        return ~self.shown.all(1) | (rounded.all(1) & are_shares(self.outputs))

    @property
    def are_labels(self) -> bool:
        """Whether every answer names one class and says no more, so that none has a confidence."""
        bare = (self.shown.sum(1) == 1) & (self.scores.amax(1) == 0)
        return self.of_classes and bool((bare | ~self.valid).all())

    def limited(self, access: Access) -> Answers:
        """What would be left of these answers if the model told less."""
        if (most := classes_shown(access)) is None:
            return self
        if access == "label":
            shown = self.scores.argmax(1, keepdim=True)
            values = torch.zeros_like(shown, dtype=self.scores.dtype)
        else:
            values, shown = self.log_probabilities.topk(min(most, self.scores.shape[1]))
        scores = torch.full_like(self.scores, ABSENT).scatter_(1, shown, values.clamp(min=ABSENT))
        return Answers(scores, True, self.valid, self.outputs)


class OutputKind:
    """Works out what kind of numbers a model returns, from all that it has returned so far.

    Outputs count as probabilities (or as their logarithms) until one row cannot be. They need
    not sum to 1: classes may be hidden, or each have a sigmoid of its own.
    """

    def __init__(self, declared: Outputs, so_far: str | None = None) -> None:
        """`so_far` is the `name` that earlier answers have shown."""
        self._are_independent = declared == "multi-label"
        declared = self._declared = _AS_READ.get(declared, declared)
        self._may_be_probabilities = declared != "logits" and so_far in (None, "probabilities")
        not_ruled_out = so_far in (None, "log-probabilities")
        excluded = declared == "probabilities" or self._are_independent
        self._may_be_logarithms = not_ruled_out and not excluded

    @property
    def name(self) -> str:
        if self._may_be_probabilities:
            return "probabilities"
        return "log-probabilities" if self._may_be_logarithms else "logits"

    def observe(self, outputs: Tensor) -> None:
        """Rule out the kinds that these (N, columns) outputs contradict."""
        if self._declared == "probabilities" or self.name == "logits":
            return
        if not self._may_be_logarithms:
            least, most = torch.stack(outputs.aminmax()).tolist()
            if least >= 0 and most <= 1:
                return
        logarithms = _look_like_distributions(outputs.exp()) & (outputs.shape[1] > 1)
        broken = ~outputs.isfinite().all(1) & ~logarithms
        possible = (torch.stack([are_shares(outputs), logarithms]) | broken).all(1).tolist()
        self._may_be_probabilities &= possible[0]
        self._may_be_logarithms &= possible[1]

    def read(self, outputs: Tensor) -> Answers:
        given = outputs
        if outputs.shape[1] == 1:
            other = 1 - outputs if self._may_be_probabilities else torch.zeros_like(outputs)
            outputs = torch.cat([other, outputs], 1)
        if self.name == "log-probabilities":
            # Here minus infinity is an honest zero.
            outputs = outputs.where((outputs != -torch.inf) | outputs.isinf().all(1, True), ABSENT)
        valid = outputs.abs().amax(1) < torch.inf
        if self._may_be_probabilities:
            outputs = outputs.clamp(min=_LEAST_PROBABILITY).log()
        elif has_sigmoids := self._are_independent and given.shape[1] > 1:
            outputs = torch.nn.functional.logsigmoid(outputs)
        normalised = self.name != "logits" or has_sigmoids
        return Answers(outputs.where(valid[:, None], 0), normalised, valid, given)


def as_they_are(outputs: Tensor) -> Answers:
    """Outputs that are no class scores, each image's as one row."""
    outputs = outputs.reshape(len(outputs), -1)
    valid = outputs.isfinite().all(1)
    return Answers(outputs.masked_fill(~valid[:, None], 0), False, valid, outputs, False)


def discrepancy(first: Tensor, second: Tensor, unit: float) -> Tensor:
    """(N,) how far two outputs for the same images lie apart, in proportion to their size.

    It looks at the two leading classes, and at probabilities through their logarithms: those of
    any two confident models are nearly equal. `unit` is the size below which scores count as zero.
    """
    both = torch.cat([first, second.to(first.dtype)])
    if both.shape[1] == 1:
        logarithms = torch.cat([1 - both, both], 1).clamp(min=1e-3).log()
    else:
        logarithms = both.clamp(min=_LEAST_PROBABILITY).log()
    shares = are_shares(both).view(2, -1, 1).all(0).repeat(2, 1)
    scores = logarithms.where(shares, both).nan_to_num(ABSENT, -ABSENT, ABSENT)
    first, second = scores.split(len(first))
    top, classes = first.topk(2)
    change = (second.gather(1, classes) - top).abs().maximum((second.topk(2).values - top).abs())
    return (change / (unit + top.abs() + top[:, :1].abs())).amax(1)


def unit_of(outputs: Tensor) -> float:
    """1, or less for a model whose numbers are all tiny."""
    return float((10 * outputs.nan_to_num(0, 0, 0).abs().amax()).clamp(0.05, 1))


def are_shares(outputs: Tensor) -> Tensor:
    """Per row, whether all its numbers lie within [0, 1]."""
    return ((outputs >= 0) & (outputs <= 1 + 1e-6)).all(1)


def _look_like_distributions(outputs: Tensor) -> Tensor:
    """Per row: perhaps rounded, or with all but its top classes set to zero."""
    in_range, columns = are_shares(outputs), outputs.shape[1]
    total, shown = outputs.sum(1), (outputs > 0).sum(1)
    rounding = 0.011 + 0.005 * shown
    complete = total >= 1 - rounding
    return in_range & (total <= 1 + rounding) & (complete | ((shown < columns) & (shown > 0)))
