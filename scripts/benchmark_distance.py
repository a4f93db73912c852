"""The median of the least distances that fool, beside Foolbox's, whose images are floats.

python scripts/benchmark_distance.py gradients torchvision:mnist-test torchvision:cifar10-test

Needs the zoo (zoo.py), and: pip install foolbox
"""

import math
from typing import Annotated

import foolbox
import torch
from benchmarking import Plain, now, print_table
from cyclopts import App, Parameter
from torch import Tensor
from zoo import Subjects

import evo_attack as ea

app = App(help=__doc__)


def correct_ones(model: ea.Model, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    correct = ea.attack(model, images, labels, budget=1).correct
    return images[correct], labels[correct]


@app.command
def gradients(subjects: Annotated[Subjects, Parameter(name="*")], *, steps: int = 1000) -> None:
    """Each cell has ours, the peer's, and the peer's time over ours. L-infinity is in levels."""
    contests = (
        (
            ea.APGD(0.6, shrink=True),
            foolbox.attacks.LInfFMNAttack(steps, max_stepsize=10),
            math.inf,
        ),
        (ea.APGD(10, "l2", shrink=True), foolbox.attacks.DDNAttack(steps=steps), 2),
    )
    rows = []
    for name, model, *data in subjects:
        (images, labels), plain, row = correct_ones(model, *data), Plain(model), [name]
        for method, peer, order in contests:
            ours, began = ea.attack(model, images, labels, method, steps), now()
            floats, wrapped = images.to(plain.device) / 255, foolbox.PyTorchModel(plain, (0, 1))
            found, _, fooled = peer(wrapped, floats, labels.to(plain.device), epsilons=None)
            lengths = (found - floats).flatten(1).norm(order, dim=1).where(fooled, torch.inf)
            theirs = lengths.median() if order == 2 else (255 * lengths.median()).ceil()
            ratio = (now() - began) / ours.seconds
            row.append(f"{median_distance(ours):.3g} / {theirs:.3g}, {ratio:.1f}")
        for method in (ea.SparsePGD(60, shrink=True), ea.Pixel(60, shrink=True)):
            row.append(f"{median_distance(ea.attack(model, images, labels, method, steps)):g}")
        rows.append(row)
    print_table(["Network", "L-infinity / FMN", "L2 / DDN", "SparsePGD", "Pixel"], rows)


def median_distance(result: ea.Result) -> float:
    return float(result.distance.where(result.success, torch.inf).median())


if __name__ == "__main__":
    app()
