"""The box-constrained L-BFGS attack (Szegedy et al., 2014), with the model's passes batched.

SciPy optimises one image at a time and calls back for each evaluation. So each image's
optimiser runs in a greenlet that hands over its question and sleeps until the batch is answered.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from greenlet import getcurrent, greenlet
from threadpoolctl import ThreadpoolController
from torch import Tensor

from evo_attack.criteria import log_odds
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.whitebox.gradients import (
    GradientSearch,
    differentiate,
    granted_one_each,
    usable_gradient,
)
from evo_attack.whitebox.least_change import LeastChange, Question, Reply

MOST_RIVALS = 9
_THREAD_POOLS = ThreadpoolController()


class BoxConstrained(GradientSearch):
    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        goal, scores = evaluator.goal, evaluator.clean.scores[evaluator.active]
        if not goal.by_top_class:  # there is no class to aim at, so it aims at the margin
            rivals, gaps = (
                torch.zeros_like(evaluator.active)[:, None],
                -goal.margin(scores)[:, None],
            )
        else:
            others = scores.scatter(1, goal.labels[:, None], -torch.inf)
            rivals = others.topk(min(MOST_RIVALS, scores.shape[1] - 1)).indices
            rivals = goal.targets[:, None] if goal.targeted else rivals
            gaps = scores.amax(1, keepdim=True) - scores.gather(1, rivals)
        gaps = gaps.clamp(1e-3 * evaluator.unit)
        budgets = evaluator.oracle.remaining(evaluator.active) - evaluator.reserve
        originals = self.originals.flatten(1).cpu().double().numpy()
        self._workers = [greenlet(self._work) for _ in originals]
        tasks = zip(originals, rivals.tolist(), gaps.tolist(), budgets.tolist(), strict=True)
        self._questions: list[Question] = [
            worker.switch(*task) for worker, task in zip(self._workers, tasks, strict=True)
        ]

    @staticmethod
    def _work(original: np.ndarray, rivals: list[int], gaps: list[float], budget: int) -> None:
        ask = getcurrent().parent.switch
        LeastChange(ask, original, budget).find(rivals, gaps)

    def generate(self) -> Tensor:
        images = torch.from_numpy(np.stack([question.image for question in self._questions]))
        return images.float().to(self.generator.device).view_as(self.originals)[:, None]

    def evaluate(self, genes: Tensor) -> Tensor:
        evaluator, device = self.evaluator, genes.device
        asked = granted_one_each(evaluator)
        self._asked = asked.tolist()
        questions = [self._questions[place] for place in self._asked]
        rows, images = evaluator.active[asked], genes[asked, 0]
        aims = torch.tensor([q.target for q in questions], device=device)
        softness = torch.tensor([q.softness for q in questions], device=device)[:, None]
        goal, confidence = evaluator.goals[rows], evaluator.goals.confidence

        def objective(scores: Tensor, part: slice) -> Tensor:
            """Minus the cross-entropy of sharpened scores; at its knee, the goal is just met."""
            if confidence is None and goal.by_top_class:
                return F.logsigmoid(log_odds(scores / softness[part], aims[part]))
            return F.logsigmoid(lead(scores, part) / softness[part, 0])

        def lead(scores: Tensor, part: slice) -> Tensor:
            if confidence is None:
                return goal[part].margin(scores)
            return log_odds(scores, aims[part]) - math.log(max(confidence / (1 - confidence), 1))

        answers, gradient = differentiate(evaluator.oracle, images, rows, objective)
        gradient = usable_gradient(evaluator, rows, gradient)
        evaluator.note_answers(rows, answers, goal, goal.margin(answers.scores))
        everything = slice(None)
        # A lead within the model's rounding might not survive the confirming query.
        least_lead = evaluator.oracle.rounding * evaluator.unit
        reached = answers.valid & (lead(answers.scores, everything) > least_lead)
        values = objective(answers.scores, everything).float()
        slopes = gradient.flatten(1).neg_().cpu().double().numpy()
        self._replies = list(map(Reply, (-values).tolist(), slopes, reached.tolist(), strict=True))

        if final := [place for place, question in enumerate(questions) if question.final]:
            offered = torch.tensor(final, device=device)
            candidates = self.toolbox.render(evaluator.images[rows[offered]], images[offered])
            evaluator.consider(candidates, rows[offered], answers[offered], goal[offered])
            ran_low = torch.tensor([questions[place].ran_low for place in final], device=device)
            # Its line searches need answers that repeat, and it must end on an image that fools.
            evaluator.evidence.cut_short[rows[offered]] = (
                ran_low | ~reached[offered] | evaluator.oracle.varies
            )
        fitness = torch.full(genes.shape[:2], -torch.inf, device=device)
        return fitness.index_copy_(0, asked, values[:, None])

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        # BLAS's idle threads would spin, and take the cores from the model.
        with _THREAD_POOLS.limit(limits=1, user_api="blas"):
            for place, reply in zip(self._asked, self._replies, strict=True):
                self._questions[place] = self._workers[place].switch(reply)
        ended = [worker.dead for worker in self._workers]
        self.evaluator.end_searches(torch.tensor(ended, device=genes.device))

    def retire(self, staying: Tensor) -> None:
        super().retire(staying)
        self._workers = [self._workers[place] for place in staying.tolist()]
        self._questions = [self._questions[place] for place in staying.tolist()]
