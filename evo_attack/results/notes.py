"""What a reader must know before trusting a run's figures."""

from collections import Counter
from collections.abc import Iterator, Mapping

from torch import Tensor

from evo_attack.data.classes import NONE, Classes
from evo_attack.evolve.evaluator import REPEATS, REPEATS_TO_BE_RIGHT, REPEATS_TO_FOOL
from evo_attack.models.description import Description
from evo_attack.models.session import GPU_REFUSED, TENSOR_REFUSED
from evo_attack.oracle.statistics import QueryStats
from evo_attack.results.attack import Detail, Rows, Status
from evo_attack.results.base import Note

_FEWEST_TO_JUDGE = 8
_NO_EVIDENCE = "They count as errors, never as robust."
_INCONCLUSIVE = "They are inconclusive, never robust."
_BY_DETAIL = {
    Detail.CUT_OFF: f"max_queries ran out before {{count}} finished. {_NO_EVIDENCE}",
    Detail.INVALID: f"The model gave NaN or infinite scores in {{count}}. {_NO_EVIDENCE}",
    Detail.OUT_OF_BOUND: f"In {{count}} the result broke the threat's bound. {_NO_EVIDENCE}",
    Detail.NO_GRADIENT: (
        "In {count} the gradients were zero, so the attack learned nothing: the model may round "
        f"its input. {_NO_EVIDENCE} Use a query-only method."
    ),
    Detail.FLAT: (
        f"In {{count}} the scores never moved, so the search was blind. {_INCONCLUSIVE} The model "
        "may be constant, or its answers rounded, reduced to a label or drowned in noise."
    ),
    Detail.BLIND: (
        f"In {{count}} too few answers showed a change to steer by. {_INCONCLUSIVE} The model's "
        "answers may be rounded or noisy, or the budget too small."
    ),
    Detail.NOT_BEGUN: (
        f"In {{count}} the budget ended before any answer could be put to use. {_INCONCLUSIVE} "
        "Raise the budget."
    ),
    Detail.CUT_SHORT: (
        f"In {{count}} the method stopped short of its end. {_INCONCLUSIVE} Raise the budget, "
        "or try another method."
    ),
    Detail.RANDOM: (
        f"Random search failed in {{count}}, which says little about the model. {_INCONCLUSIVE}"
    ),
    Detail.NO_HEADWAY: (
        f"In {{count}} no candidate came nearer than the original. {_INCONCLUSIVE} The model's "
        "answers or gradients may mislead this method."
    ),
    Detail.UNCONFIRMED: (
        f"In {{count}} a candidate fooled the model, but not when asked again. {_INCONCLUSIVE}"
    ),
    Detail.BEYOND_BOUND: (
        f"In {{count}} every candidate lay beyond the bound. {_INCONCLUSIVE} Check that the search "
        "uses the threat's units."
    ),
    Detail.NO_START: (
        f"In {{count}} by labels, no image that fools was found to start from. {_INCONCLUSIVE} "
        "Give images that the model puts in the wanted class (starts= or --starts)."
    ),
    Detail.CLOSING_IN: (
        "In {count} by labels, the change that fools was still shrinking towards the bound. "
        f"{_INCONCLUSIVE} Raise the budget."
    ),
    Detail.TIED: (
        f"In {{count}} the true class tied for the last of the top places. {_INCONCLUSIVE} The "
        "model may round its scores."
    ),
    Detail.COMPRESSED: (
        "In {count} JPEG alone changed the image by more than a quarter of the bound. "
        f"{_INCONCLUSIVE} Raise the bound or jpeg_quality."
    ),
    Detail.IS_TARGET: "Counted in clean accuracy alone: {count} whose label is the target.",
    Detail.EXHAUSTED: "In {count} every candidate was tried, so a larger budget would not help.",
}
FOOLING_NOTES = {
    "invalid": "Some images got NaN or infinite scores, and were discarded.",
    "cut_off": "max_queries ran out before some images were confirmed as fooling.",
    "labels_only": "The model gives only labels, so there is no confidence to reach or to report.",
    "flat": (
        "The scores never moved, so the search was blind. The model may be constant, or its "
        "answers rounded or reduced to a label."
    ),
    "still_rising": (
        "The run ended while the confidence was still rising, so the model is easier to fool than "
        "these figures say. Raise the budget, or share it among fewer classes."
    ),
    "zero_gradients": (
        "The gradients were all zero, so this is no yardstick. Evolve shapes, which needs none."
    ),
    "hidden": (
        "No answer showed some of the classes, so their searches had no score to climb. That says "
        "nothing of how hard they are to fool. Raise the budget."
    ),
    "answers_vary": (
        "The model's answers to the same image vary, as if at random. Each confidence is what "
        f"{REPEATS_TO_FOOL} of {REPEATS} repeats reached, or the lowest if the budget allowed "
        "fewer."
    ),
}


def one_class(predicted: Tensor, labels: Tensor | None, classes: Classes) -> Note | None:
    """The fault of a model that gives every image one class, unless the labels say that too."""
    answered = predicted != NONE
    given = predicted[answered].unique()
    if answered.sum() < _FEWEST_TO_JUDGE or len(given) > 1:
        return None
    if labels is not None and (labels[answered] == given).all():
        return None
    name = classes.name(int(given))
    return Note(
        f"The model gives all {int(answered.sum()):,} images one class, {name}, so no verdict on "
        "it can stand. Check its input range and preprocessing."
        + (f" If they are all of that class, say so (--labels {name})." if labels is None else ""),
        "one_class",
    )


def classes_left_out(rows: Rows, classes_given: int | None) -> list[Note]:
    taken = len(rows.labels.unique())
    if classes_given is None or taken >= classes_given:
        return []
    return [
        Note(
            f"The images taken are of only {taken:,} of the set's {classes_given:,} classes, so "
            "the verdict says nothing about the others.",
            "classes_left_out",
        )
    ]


def same_weights(surrogate: str) -> Note:
    return Note(
        f"The surrogate {surrogate} has the model's own weights, so these figures are those of an "
        "attacker who has the model.",
        "surrogate_is_the_model",
    )


def near_chance(correct: int, answered: int, classes: int) -> str | None:
    if answered < _FEWEST_TO_JUDGE or correct / answered > 1 / classes + 0.1:
        return None
    return (
        f"The model is right on only {correct} of the first {answered} images, which is near "
        "chance. Check that the labels follow the model's class order, and that the model gets "
        "its preprocessing (mean, std and shape)."
    )


def closing_notes(rows: Rows, stats: QueryStats, kind_guessed: bool) -> list[Note]:
    counts = Counter(rows.detail)
    notes = [
        Note(
            note.format(count=f"{counts[detail]:,} search{'es' * (counts[detail] > 1)}"),
            detail.name.lower(),
        )
        for detail, note in _BY_DETAIL.items()
        if counts[detail]
    ]
    if stats.varies:
        notes.append(
            Note(
                f"The model's answers to the same image vary, at random or with the batch. An "
                f"image counted as correct if {REPEATS_TO_BE_RIGHT} of {REPEATS} repeats were "
                f"right, and as fooled if {REPEATS_TO_FOOL} of {REPEATS} were fooled, each sent "
                "alone.",
                "answers_vary",
            )
        )
    if stats.columns == 1 and stats.outputs == "probabilities" and kind_guessed:
        notes.append(
            Note(
                "The model's one output stayed within [0, 1], so it was read as the probability of "
                "class 1. If it is a logit, set outputs to logits.",
                "read_as_probability",
            )
        )
    return notes


def about_resizing(model: Description, rows: Rows) -> Iterator[Note]:
    if model.takes_files and not model.shape and rows.has_status(Status.BUDGET_SPENT).any():
        yield Note(
            "The images were sent at their own size. If the server resizes them, it is easier to "
            "fool than this run shows. `check` finds the size to give as --shape.",
            "may_resize",
        )


def about_model(model: Description, overhead: Mapping[str, int]) -> Iterator[Note]:
    if model.untrained:
        yield Note(
            f"{model.name} is untrained: its class was given no weights, so these figures are of "
            "a random network. Name its weights (weights= or --weights).",
            "untrained",
        )
    if model.learning_cost and model.classes.other is not None:
        yield Note(
            f"The model's classes were not listed, so {model.classes.count:,} were taken from its "
            "answers and the labels. It may have more, which no search aimed at.",
            "classes_learned",
        )
    if model.jpeg:
        yield Note(
            f"Images went to the model as JPEG of quality {model.jpeg.quality}. Each success is "
            "the file that was sent, and its change is measured after decoding.",
            "jpeg",
        )
    if GPU_REFUSED in overhead and TENSOR_REFUSED not in overhead:
        yield Note("The model failed on the GPU, so it ran on the CPU.", "gpu_refused")
