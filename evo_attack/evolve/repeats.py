"""Verdicts on a model whose answers vary: by a majority of fresh repeats."""

import torch
from torch import Tensor

from evo_attack.goals import Goal
from evo_attack.oracle import Oracle

REPEATS = 20
"""How often an image is asked again once the model's answers are known to vary."""
REPEATS_TO_FOOL = 19
"""Nearly all, since a long search gives luck hundreds of tries."""
REPEATS_TO_BE_RIGHT = 11


def majority(
    oracle: Oracle,
    images: Tensor,
    rows: Tensor,
    goal: Goal,
    outputs: Tensor,
    needed: int = REPEATS_TO_FOOL,
) -> tuple[Tensor, Tensor, Tensor]:
    """Which images meet their goal in `needed` of `REPEATS` fresh answers, and which do not.

    Asking stops as soon as the verdict is certain; an image whose budget ends first has none.
    Also returns `outputs`, with one such answer in the place of each image that passed.
    """
    met, missed = torch.zeros((2, len(rows)), dtype=torch.int64, device=rows.device)
    meeting = outputs.clone()
    while True:
        undecided = (met < needed) & (missed <= REPEATS - needed)
        asked = oracle.grant(rows, undecided[:, None]).nonzero()[:, 0]
        if len(asked) == 0:
            passed = met >= needed
            return passed, missed > REPEATS - needed, meeting.where(passed[:, None], outputs)
        fresh = oracle.outputs(images[asked], rows[asked])
        answers = oracle.read(fresh)
        meets = answers.valid & (goal[asked].margin(answers.scores) > 0)
        met[asked] += meets
        missed[asked] += ~meets
        meeting[asked] = fresh.where(meets[:, None], meeting[asked])
