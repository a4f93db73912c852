"""Verdicts on a model whose answers vary: by a majority of fresh repeats."""

from typing import NamedTuple

import torch
from torch import Tensor

from evo_attack.goals import Goal
from evo_attack.oracle import Oracle

REPEATS = 20
"""How often an image is asked again once the model's answers are known to vary."""
REPEATS_TO_FOOL = 19
"""Nearly all, since a long search gives luck hundreds of tries."""
REPEATS_TO_BE_RIGHT = 11


class Majority(NamedTuple):
    """Per image. One whose budget ended first has neither `passed` nor `failed`.

    Attributes:
        outputs: An answer that met the goal where it passed, and otherwise the earlier one.
        spread: How far apart the margins of all its answers lay.
    """

    passed: Tensor
    failed: Tensor
    outputs: Tensor
    spread: Tensor


def majority(
    oracle: Oracle,
    images: Tensor,
    rows: Tensor,
    goal: Goal,
    outputs: Tensor,
    needed: int = REPEATS_TO_FOOL,
) -> Majority:
    """Whether images meet their goal in `needed` of `REPEATS` fresh answers.

    Asking stops as soon as that is certain. Each image goes alone, as a user would send it: the
    answers may vary with the rest of the batch.
    """
    met, missed = torch.zeros((2, len(rows)), dtype=torch.int64, device=rows.device)
    meeting = outputs.clone()
    least, most = goal.margin(oracle.read(outputs).scores).repeat(2, 1)
    while True:
        undecided = (met < needed) & (missed <= REPEATS - needed)
        asked = oracle.grant(rows, undecided[:, None]).nonzero()[:, 0]
        if len(asked) == 0:
            passed, failed = met >= needed, missed > REPEATS - needed
            return Majority(passed, failed, meeting.where(passed[:, None], outputs), most - least)
        answers = oracle.ask(images[asked], rows[asked], focus=goal.classes[asked], alone=True)
        margin = goal[asked].margin(answers.scores)
        meets = answers.valid & (margin > 0)
        met[asked] += meets
        missed[asked] += ~meets
        meeting[asked] = answers.outputs.where(meets[:, None], meeting[asked])
        least[asked], most[asked] = least[asked].minimum(margin), most[asked].maximum(margin)
