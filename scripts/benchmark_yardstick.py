"""Ours beside torchattacks' on the zoo: robust accuracy, and success against queries.

python scripts/benchmark_yardstick.py accuracy torchvision:mnist-test torchvision:cifar10-test
python scripts/benchmark_yardstick.py queries torchvision:mnist-test torchvision:cifar10-test

Train the zoo first (zoo.py). Needs: pip install --no-deps torchattacks
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
import torchattacks
from benchmarking import Plain, now, print_table
from cyclopts import App, Parameter
from torch import Tensor, nn
from zoo import MEMBERS, Subjects

import evo_attack as ea

MARKS = (50, 100, 500, 1000, 2500, 5000)
Flat = Annotated[Subjects, Parameter(name="*")]
app = App(help=__doc__)


@dataclass
class Case:
    name: str
    model: ea.Model
    images: Tensor
    labels: Tensor
    method: ea.APGD

    @property
    def for_peers(self) -> dict[str, object]:
        bound = self.method.threat.bound
        norm, eps = ("L2", bound) if self.method.norm == "l2" else ("Linf", bound / 255)
        return {"norm": norm, "eps": eps, "seed": 0}


def cases(subjects: Subjects) -> Iterator[Case]:
    for name, model, images, labels in subjects:
        linf, l2 = (MEMBERS[name].linf, MEMBERS[name].l2) if name in MEMBERS else ("76/255", 2)
        for method in (ea.APGD(linf), ea.APGD(l2, "l2")):
            yield Case(name, model, images, labels, method)


def shown(row: list[object]) -> list[object]:
    print(*row, sep=" | ", file=sys.stderr)
    return row


def cascade(case: Case, right: Tensor, *attacks: Callable) -> int:
    """It clears `right` where they fool. A rounded change that passes the bound is scaled back."""
    model, threat = Plain(case.model), case.method.threat
    for attack in attacks:
        if not right.any():
            break
        images, labels = (part[right].to(model.device) for part in (case.images, case.labels))
        found = attack(model, **case.for_peers)(images / 255, labels).detach()
        bounds = torch.full_like(labels, threat.bound, dtype=torch.float64)
        found = threat.project(images, (found * 255).round().byte(), bounds)
        with torch.no_grad():
            right[right.clone()] = (model(found / 255).argmax(1) == labels).cpu()
    return int(right.sum())


@app.command
def accuracy(subjects: Flat, *, fab: bool = False) -> None:
    """The images that are right and were not fooled.

    Args:
        fab: Let the peers end with targeted FAB, which makes them all of AutoAttack.
    """
    rows = []
    for case in cases(subjects):
        data, method = (case.model, case.images, case.labels), case.method
        ours = ea.attack(*data, method)
        comparison = ea.compare(*data, ea.Threats(method.norm, **{method.norm: method.eps}))
        (worst,) = comparison.summary()["worst_case"]
        right, began = ours.correct.clone(), now()
        white = [partial(kind, steps=100) for kind in (torchattacks.APGD, torchattacks.APGDT)]
        by_gradients = cascade(case, right, *white)
        rest = [partial(torchattacks.Square, n_queries=5000, resc_schedule=False)]
        rest += [partial(torchattacks.FAB, steps=100, multi_targeted=True)] * fab
        by_all = cascade(case, right, *rest)
        counts = worst["correct"], int((ours.correct & ~ours.success).sum()), by_gradients
        counts += worst["correct"] - worst["fooled"], by_all
        ratio = f"{comparison.seconds / (now() - began):.2f}"
        rows.append(shown([case.name, method.threat, *counts, ratio]))
    headings = ["Clean", "APGD", "APGD and APGD-T", "compare", "All peers", "Our time over theirs"]
    print_table(["Network", "Threat", *headings], rows)


class Rounding(nn.Sequential):
    """It takes 8-bit images. Square drops the images that it fools, so batch sizes count them."""

    def __init__(self, model: Plain) -> None:
        super().__init__(model)
        self.sizes: list[int] = []

    def forward(self, images: Tensor) -> Tensor:
        self.sizes.append(len(images))
        return super().forward((images * 255).round() / 255)


@torch.no_grad()
def square_counts(case: Case, correct: Tensor, first_share: float) -> list[int]:
    model = Rounding(Plain(case.model)).to(memory_format=torch.channels_last)
    options = {"n_queries": MARKS[-1], "p_init": first_share, "resc_schedule": False}
    torchattacks.Square(model, **case.for_peers, **options)(
        case.images[correct] / 255, case.labels[correct]
    )
    # Its first call is about the clean images.
    left = model.sizes[1:] + [0] * (MARKS[-1] + 1)
    return [int(correct.sum()) - left[mark] for mark in MARKS]


@app.command
def queries(subjects: Flat) -> None:
    """The images fooled within so many queries: ours, and the better of two settings of Square."""
    rows = []
    for case in cases(subjects):
        is_l2 = case.method.norm == "l2"
        method = (ea.L2 if is_l2 else ea.Linf)(case.method.eps)
        ours = ea.attack(case.model, case.images, case.labels, method, MARKS[-1])
        fooled = [int((ours.success & (ours.first_success <= mark)).sum()) for mark in MARKS]
        shares = (0.8, 0.1 if is_l2 else 0.05)
        theirs = map(
            max, *(square_counts(case, ours.correct, share) for share in shares), strict=True
        )
        cells = [f"{own} / {peer}" for own, peer in zip(fooled, theirs, strict=True)]
        rows.append(shown([case.name, method.threat, int(ours.correct.sum()), *cells]))
    print_table(["Network", "Threat", "Correct", *MARKS], rows)


if __name__ == "__main__":
    app()
