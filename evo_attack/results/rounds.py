"""How hard a model was to fool after each round of the defence. A line is one encoding's."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from evo_attack.results.base import Note
from evo_attack.results.formatting import percent, share
from evo_attack.whitebox.training_settings import Training

Rounds = Sequence[Mapping[str, Any]]
ROUND_COLUMNS = ("Round", "Clean", "Encoding", "Fooled", "Median", "Queries")
UNSEEN = "gradient"


def round_rows(rounds: Rounds) -> list[list[str]]:
    rows = []
    for number, lines in groupby(rounds, lambda line: line["round"]):
        for place, line in enumerate(lines):
            start = (
                ["", ""] if place else [str(number or "before"), percent(line["clean_accuracy"])]
            )
            fooled = f"{line['fooled']:,} of {line['searches']:,}"
            sure, queries = percent(line["median_confidence"]), f"{line['queries']:,}"
            rows.append([*start, line["encoding"], fooled, sure, queries])
    return rows


def rounds_verdict(rounds: Rounds, method: Training) -> list[str]:
    if not rounds:
        return []
    (was, unseen_was), (now, unseen) = (_ends(rounds, number) for number in (0, method.rounds))
    return [
        f"After round {method.rounds}, the best evolved encoding, {now['encoding']}, reaches "
        f"{100 * method.fooling_confidence:g}% confidence in {_share(now)} searches for a class, "
        f"with {now['queries']:,} queries a run. Before, the best did in {_share(was)}, with "
        f"{was['queries']:,}.",
        f"Gradient ascent, whose images were never trained on, does in {_share(unseen)}. Before, "
        f"it did in {_share(unseen_was)}.",
        f"Clean accuracy went from {was['clean_accuracy']:.1%} to {now['clean_accuracy']:.1%}.",
    ]


def rounds_notes(rounds: Rounds, method: Training) -> Iterator[Note]:
    (was, _), (now, unseen) = (_ends(rounds, number) for number in (0, method.rounds))
    if 2 * was["fooled"] < was["searches"]:
        yield Note(
            "Most classes were not fooled before training either, so these searches are too short "
            "to show what it gained. Raise fooling_budget.",
            "inconclusive",
        )
    if unseen["fooled"] > now["fooled"]:
        yield Note(
            "Gradient ascent still fools more classes than evolution does. Such images exist, and "
            "a longer search by queries may find them.",
            "still_foolable",
        )


def _ends(rounds: Rounds, number: int) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """A round's best line of those that were trained on, and the other one."""
    lines = {line["encoding"]: line for line in rounds if line["round"] == number}
    unseen = lines.pop(UNSEEN)
    return max(lines.values(), key=lambda line: (line["fooled"], -line["queries"])), unseen


def _share(line: Mapping[str, Any]) -> str:
    return share(line["fooled"], line["searches"])
