"""What counts as fooling a model, and how near an answer comes to it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Goal:
    """One goal per search. Each measure takes (N, classes) scores and is higher when nearer.

    Attributes:
        classes: (N,) the class to reach if `targeted`, otherwise the class to leave.
        confidence: The probability of the wrong class at which a search may stop.
    """

    classes: Tensor
    targeted: bool
    confidence: float | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return Goal(self.classes[rows], self.targeted, self.confidence)

    def margin(self, scores: Tensor) -> Tensor:
        """Positive exactly where the model is fooled. A tie is no success."""
        own, others = _split(scores, self.classes)
        best_other = others.amax(1)
        return own - best_other if self.targeted else best_other - own

    def odds(self, scores: Tensor) -> Tensor:
        """Ranks as the target's probability does, or minus the true class's, without saturating."""
        own, others = _split(scores, self.classes)
        lead = own - others.logsumexp(1)
        return lead if self.targeted else -lead

    def fitness(self, scores: Tensor) -> Tensor:
        """What a search should climb, unless its paper says otherwise."""
        if self.targeted:
            return self.odds(scores)
        if self.confidence is None:
            return self.margin(scores)
        rivals = _split(scores, self.classes)[1].argmax(1)
        return Goal(rivals, targeted=True).odds(scores)


def _split(scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    column = classes[:, None]
    return scores.gather(1, column)[:, 0], scores.scatter(1, column, -torch.inf)
