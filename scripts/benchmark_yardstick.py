"""Robust accuracy on the zoo: ours beside torchattacks', whose images are rounded to 8 bits.

python scripts/benchmark_yardstick.py torchvision:mnist-test torchvision:cifar10-test

Train the zoo first (zoo.py). Needs: pip install --no-deps torchattacks
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
import torchattacks
from benchmarking import Plain, now, print_table
from cyclopts import run
from torch import Tensor, nn
from zoo import DIGITS, MEMBERS

import evo_attack as ea

HEADINGS = (
    "Network", "Threat", "Clean", "APGD", "Peers' APGD and APGD-T", "Their time over ours",
    "compare", "With Square too",
)  # fmt: skip


def survivors(
    model: nn.Module, images: Tensor, labels: Tensor, threat: ea.Threat, attack: Callable
) -> Tensor:
    """Which images stay right. A rounded change that passes the bound is scaled back into it."""
    if len(images) == 0:
        return torch.zeros(0, dtype=torch.bool, device=images.device)
    found = (attack(images / 255, labels).detach() * 255).round().to(torch.uint8)
    found = threat.project(
        images, found, torch.full_like(labels, threat.bound, dtype=torch.float64)
    )
    with torch.no_grad():
        return model(found / 255).argmax(1) == labels


def row(
    name: str, model: ea.Model, images: Tensor, labels: Tensor, method: ea.APGD, square: int
) -> list[object]:
    ours = ea.attack(model, images, labels, method)
    plain, threat, is_l2 = Plain(model), method.threat, method.norm == "l2"
    on_device, right = (
        (images.to(plain.device), labels.to(plain.device)),
        ours.correct.to(plain.device, copy=True),
    )
    peer = {
        "norm": "L2" if is_l2 else "Linf",
        "eps": threat.bound / (1 if is_l2 else 255),
        "seed": 0,
    }

    def cascade(*attacks: Callable) -> int:
        for attack in attacks:
            rest = (part[right] for part in on_device)
            right[right.clone()] = survivors(plain, *rest, threat, attack(plain, **peer))
        return int(right.sum())

    began = now()
    theirs = cascade(partial(torchattacks.APGD, steps=100), partial(torchattacks.APGDT, steps=100))
    cells = [
        name,
        threat,
        int(ours.correct.sum()),
        int((ours.correct & ~ours.success).sum()),
        theirs,
    ]
    cells.append(f"{(now() - began) / ours.seconds:.1f}")
    if square:
        threats = ea.Threats(method.norm, **{method.norm: method.eps})
        (case,) = ea.compare(model, images, labels, threats).summary()["worst_case"]
        cells.append(case["correct"] - case["fooled"])
        cells.append(cascade(partial(torchattacks.Square, n_queries=square, resc_schedule=False)))
    print(*cells, sep=" | ", file=sys.stderr)
    return cells


def main(
    mnist: str,
    cifar10: str,
    /,
    *,
    names: tuple[str, ...] = tuple(MEMBERS),
    robust_mnist: str | None = None,
    first: int = 100,
    square: int = 5000,
) -> None:
    """Each figure is the number of images that are right and were not fooled.

    Args:
        names: Of the zoo's networks; by default all.
        robust_mnist: One more MODEL, judged at L-infinity 76/255 and L2 2.
        square: The queries of the peers' Square. 0 leaves out both it and `compare`.
    """
    cases = [(n, MEMBERS[n](), MEMBERS[n].linf, MEMBERS[n].l2) for n in names]
    if robust_mnist:
        cases.append(("robust_mnist", ea.load_model(robust_mnist, shape=DIGITS), "76/255", 2))
    rows = []
    for name, model, linf, l2 in cases:
        data = ea.load_images(mnist if model.shape == DIGITS else cifar10, model, first=first)
        rows += [row(name, model, *data, m, square) for m in (ea.APGD(linf), ea.APGD(l2, "l2"))]
    print_table(HEADINGS[: len(rows[0])], rows)


if __name__ == "__main__":
    run(main)
