"""What to ask of a surrogate, whose outputs need not be the victim's classes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from evo_attack.criteria import WrongClass
from evo_attack.data.classes import NONE
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.oracle.answers import ABSENT

BROAD = 0.3
"""In a prototype, the weight of all outputs beside that of the leading ones."""
RIVAL = 0.5
"""The pull towards a rival among the surrogate's own outputs, beside the push from its answer."""
MOST_RIVALS = 4


class Head:
    """Turns the slopes of the goal in the victim's scores into weights on a surrogate's outputs.

    A class that the surrogate has goes to its own output. Any other goes to its prototype: what
    the surrogate makes of the unit's images that the victim puts in that class.
    """

    def __init__(self, evaluator: AttackEvaluator, places: list[int], clean: Tensor) -> None:
        """`places` are the surrogate's, and `clean` its scores for all of the unit's rows."""
        self._evaluator, self._width = evaluator, clean.shape[1]
        outputs = self._outputs_by_class(places, clean)
        self._unmatched = outputs == NONE
        self._classes = outputs.new_full((self._width + 1,), NONE)
        order = torch.arange(len(outputs), device=outputs.device)
        self._classes.scatter_reduce_(0, outputs % (self._width + 1), order, "amax")
        self._classes = self._classes[:-1]
        self._guesses = clean.log_softmax(1)[:, outputs].masked_fill_(self._unmatched, ABSENT)

        centred = F.normalize(clean - clean.mean(1, keepdim=True))
        features = F.normalize(clean.softmax(1) - 1 / self._width) + BROAD * centred
        # Among few images, much of their mean is each one's own.
        self._features = F.normalize(features - features.sum(0) / (len(features) + 2))
        self._runners_up = clean.topk(min(MOST_RIVALS + 1, self._width)).indices[:, 1:]
        self._predicted = predicted = evaluator.clean.predicted
        self._shares = (predicted != NONE) / (predicted[:, None] == predicted).sum(1)

    def _outputs_by_class(self, places: list[int], clean: Tensor) -> Tensor:
        """By name; or else by number, if the two are as wide and mostly agree on the originals."""
        answers, device = self._evaluator.clean, clean.device
        classes = answers.scores.shape[1]
        if classes == self._width and 2 * sum(place != NONE for place in places) < classes:
            agreement = (clean.argmax(1) == answers.predicted).float().mean()
            if not answers.of_classes or agreement >= 0.5:
                return torch.arange(classes, device=device)
        fitting = len(places) == classes and max(places) < self._width
        return torch.tensor(places if fitting else [NONE] * classes, device=device)

    def weights(self, rows: Tensor, passed_over: int) -> Tensor:
        """(rows, outputs). Where any wrong class will do, so many of the nearest are left aside."""
        slopes = self._slopes(rows, passed_over)
        by_name = slopes[:, self._classes] * (self._classes != NONE)
        by_example = (slopes * self._unmatched)[:, self._predicted].mul_(self._shares)
        # With no output to push down, an image is led away from its own features.
        away = (by_name >= 0).all(1, True) & ((slopes < 0).any(1, True) | ~by_name.any(1, True))
        weights = (by_example @ self._features).add_(by_name).sub_(self._features[rows] * away)
        if self._evaluator.goals.targeted:
            return weights
        rivals = self._runners_up[rows, passed_over % self._runners_up.shape[1], None]
        return weights.scatter_add_(1, rivals, RIVAL * away)

    def _slopes(self, rows: Tensor, passed_over: int) -> Tensor:
        """Of the fitness, at the best answer so far."""
        evaluator = self._evaluator
        assert evaluator.best_answers is not None
        goal = evaluator.goals[rows]
        scores = self._completed(evaluator.best_answers.scores[rows], rows)
        if passed_over and isinstance(goal.criterion, WrongClass):
            others = self._completed(evaluator.clean.scores[rows], rows)
            others.scatter_(1, goal.labels[:, None], -torch.inf)
            nearest = others.topk(passed_over % (scores.shape[1] - 1)).indices
            scores = scores.scatter(1, nearest, scores.amin(1, keepdim=True).expand_as(nearest) - 1)
        with torch.enable_grad():
            fitness = goal.fitness(scores.requires_grad_()).sum()
            if not fitness.requires_grad:
                return torch.zeros_like(scores, dtype=torch.float32)
            slopes = torch.autograd.grad(fitness, scores, materialize_grads=True)[0]
        return F.normalize(slopes.float().nan_to_num_(0, 0, 0), p=torch.inf)

    def _completed(self, scores: Tensor, rows: Tensor) -> Tensor:
        """The surrogate ranks the classes that an answer hides."""
        hidden = (scores <= ABSENT + 1e-3) & self._evaluator.clean.normalised
        return scores + self._guesses[rows] * hidden
