"""Train a small MNIST network in one mode, and judge it on test digits with the real attacks.

python scripts/benchmark_training.py TRAIN_IMAGES TEST_IMAGES --mode fast --eps 0.3
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
from benchmarking import print_table
from cyclopts import Parameter, run
from torch import nn

import evo_attack as ea
from evo_attack.data.classes import Classes
from evo_attack.data.loading import open_images
from evo_attack.data.sampling import Selection
from evo_attack.tasks.yardstick import robust_accuracy


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


def main(
    train: str,
    test: str,
    /,
    *,
    method: Annotated[ea.Training | None, Parameter(name="*")] = None,
    first: int = 1000,
    out: Path | None = None,
) -> None:
    """Clean and FGSM accuracy are of all test digits, and the others of the `first` so many."""
    method = replace(method or ea.Training(), final_images=0)
    torch.manual_seed(0)
    trained = ea.train(network(), train, None, method, out=out)
    print(trained.history, *trained.notes, f"Trained in {trained.seconds:.0f} s", sep="\n")
    fgsm = ea.attack(trained.model, test, None, ea.FGSM(method.eps)).summary()
    pgd = ea.attack(trained.model, test, None, ea.PGD(method.eps, 50), first=first).summary()
    # Plain accuracy under each attack, as papers give it: inconclusive images count as right.
    under_attack = ((run["correct"] - run["fooled"]) / run["images"] for run in (fgsm, pgd))
    source = open_images(test, None, trained.model.format, Classes(), Selection(first=first))
    final = robust_accuracy(trained.model, source, method.eps, 0, None, None)
    rates = fgsm["clean_accuracy"], *under_attack, final["robust_accuracy"]
    print_table(
        ["Mode", "eps", "Clean", "FGSM", "PGD-50", "APGD and 5,000 queries"],
        [[method.mode, method.eps, *(f"{rate:.1%}" for rate in rates)]],
    )


if __name__ == "__main__":
    run(main)
