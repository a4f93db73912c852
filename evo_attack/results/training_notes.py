"""What a reader must know about a training run."""

from collections.abc import Iterator
from typing import Any

from deap.tools import Logbook

from evo_attack.results.base import Note

Figures = dict[str, Any]
LEAST_GAIN = 0.01


def training_notes(
    history: Logbook, best_epoch: int, mode: str, before: Figures, final: Figures | None
) -> Iterator[Note]:
    best, last = history[best_epoch - 1], history[-1]
    if leaking := [line for line in history if line["fgsm_accuracy"] > line["clean_accuracy"]]:
        yield Note(
            "Label leaking in epoch {epoch}: accuracy under FGSM ({fgsm_accuracy:.1%}) was above "
            "clean accuracy ({clean_accuracy:.1%}). Judge by PGD ({pgd_accuracy:.1%}).".format(
                **leaking[-1]
            ),
            "label_leaking",
        )
    if mode != "plain" and last["pgd_accuracy"] < best["pgd_accuracy"] / 2:
        yield Note(
            f"Accuracy under PGD collapsed after epoch {best_epoch}, whose weights were kept.",
            "collapsed",
        )
    if final and final["undecided"]:
        yield Note(
            f"On {final['undecided']:,} of {final['judged']:,} images the final attacks showed "
            "nothing, as where gradients are zero or the model gives every image one class. "
            "Those do not count as robust; evo-attack compare gives the reasons.",
            "inconclusive",
        )
    if mode == "fooling":
        return
    measure = "robust_accuracy" if final else "pgd_accuracy"
    was, now = before[measure], (final or best)[measure]
    lost = before["clean_accuracy"] - best["clean_accuracy"]
    if now - was <= LEAST_GAIN and lost > max(now - was, 0):
        yield Note(
            f"Training lost clean accuracy ({before['clean_accuracy']:.1%} to "
            f"{best['clean_accuracy']:.1%}) and gained nothing under attack ({was:.1%} to "
            f"{now:.1%}). Keep the model that you had, or try a smaller eps, a lower "
            "learning_rate or more images.",
            "no_gain",
        )
