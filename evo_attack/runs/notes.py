"""What a reader must know before trusting a run's figures."""

from collections import Counter

from evo_attack.evolve.repeats import REPEATS, REPEATS_TO_BE_RIGHT, REPEATS_TO_FOOL
from evo_attack.results import Rows
from evo_attack.runs.unit import Detail
from evo_attack.tally import Tally

_FEWEST_TO_JUDGE_ACCURACY = 8
_NO_EVIDENCE = "They count as errors, never as robust."
_BY_DETAIL = {
    Detail.CUT_OFF: f"max_queries ran out before {{count}} finished. {_NO_EVIDENCE}",
    Detail.INVALID: f"The model gave NaN or infinite scores in {{count}}. {_NO_EVIDENCE}",
    Detail.OUT_OF_BOUND: f"In {{count}} the result broke the threat's bound. {_NO_EVIDENCE}",
    Detail.NO_GRADIENT: (
        "In {count} the gradients were zero, so the attack learned nothing: the model may round "
        f"its input. {_NO_EVIDENCE} Use a query-only method."
    ),
    Detail.IS_TARGET: "Left out of the success rate: {count} whose label is the target.",
    Detail.EXHAUSTED: "In {count} every candidate was tried, so a larger budget would not help.",
    Detail.FLAT: (
        "In {count} the scores never moved, so the search was blind. The model may be constant, "
        "or its answers rounded or reduced to a label."
    ),
}


def near_chance(correct: int, answered: int, classes: int) -> str | None:
    if answered < _FEWEST_TO_JUDGE_ACCURACY or correct / answered > 1 / classes + 0.1:
        return None
    return (
        f"The model is right on only {correct} of the first {answered} images, which is near "
        "chance. Check that the labels follow the model's class order, and that the model gets "
        "its preprocessing (mean, std and shape)."
    )


def closing_notes(rows: Rows, tally: Tally, outputs_declared: bool) -> list[str]:
    counts = Counter(rows.detail)
    notes = [
        note.format(count=f"{counts[detail]:,} search{'es' * (counts[detail] > 1)}")
        for detail, note in _BY_DETAIL.items()
        if counts[detail]
    ]
    if tally.varies:
        notes.append(
            f"The model's answers to the same image vary, as if at random. An image counted as "
            f"correct if {REPEATS_TO_BE_RIGHT} of {REPEATS} repeats were right, and as fooled if "
            f"{REPEATS_TO_FOOL} of {REPEATS} were fooled."
        )
    if tally.columns == 1 and tally.outputs == "probabilities" and not outputs_declared:
        notes.append(
            "The model's one output stayed within [0, 1], so it was read as the probability of "
            "class 1. If it is a logit, set outputs to logits."
        )
    if "GPU refused" in tally.overhead:
        notes.append("The model failed on the GPU, so it ran on the CPU.")
    return notes
