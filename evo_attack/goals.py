"""What counts as fooling a model, and how near an answer comes to it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from evo_attack.answers import ABSENT, Answers

USUAL_SPREAD = 10.0
"""From a trained network's top logit to its middle one, with ten classes or a thousand."""


@dataclass(frozen=True)
class Goal:
    """One goal per search. Each measure takes (N, classes) scores and is higher when nearer.

    Attributes:
        classes: (N,) the class to reach if `targeted`, otherwise the class to leave.
        confidence: The probability of the wrong class at which a search may stop.
        sharpness: (N,) what brings each search's logits to the usual spread, whatever their scale.
    """

    classes: Tensor
    targeted: bool
    confidence: float | None = None
    sharpness: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        sharpness = None if self.sharpness is None else self.sharpness[rows]
        return Goal(self.classes[rows], self.targeted, self.confidence, sharpness)

    def scaled_to(self, clean: Answers) -> "Goal":
        top = clean.scores.where(clean.shown, clean.scores.amax(1, keepdim=True))
        classes = top.shape[1]
        top = top.gather(1, clean.scores.topk(max(min(5, classes), classes // 2)).indices)
        spread = top.amax(1) - top.amin(1)
        return replace(self, sharpness=(USUAL_SPREAD / spread).where(spread > 1e-20, 1))

    def sharpened(self, scores: Tensor) -> Tensor:
        """Narrow logits would spread a softmax over classes that are out of the race."""
        return scores if self.sharpness is None else scores * self.sharpness[:, None]

    def soft_margin(self, scores: Tensor) -> Tensor:
        """The odds, made the same for any scale of the logits."""
        return self.odds(self.sharpened(scores))

    def signal(self, answers: Answers, margin: Tensor) -> Tensor:
        """The margin, but constant while a target is hidden: then no answer leads to it."""
        if not (self.targeted and answers.normalised):
            return margin
        return margin.where(answers.shown.gather(1, self.classes[:, None])[:, 0], 2 * ABSENT)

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
        if self.confidence is None:
            return self.soft_margin(scores) if self.targeted else self.margin(scores)
        if self.targeted:
            return self.odds(scores)
        rivals = _split(scores, self.classes)[1].argmax(1)
        return Goal(rivals, targeted=True).odds(scores)


def _split(scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    column = classes[:, None]
    return scores.gather(1, column)[:, 0], scores.scatter(1, column, -torch.inf)
