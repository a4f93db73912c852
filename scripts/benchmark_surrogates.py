"""What a surrogate saves, and what a useless one costs.

python scripts/benchmark_surrogates.py photos IMAGES --rows linf --rows l2
python scripts/benchmark_surrogates.py useless MNIST CIFAR10
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Annotated, Any

import torch
from benchmarking import Plain, print_table
from cyclopts import App, Parameter
from gfcs import queries_to_fool
from torch import Tensor, nn
from zoo import MEMBERS, Subjects

import evo_attack as ea
from evo_attack.data.classes import Classes
from evo_attack.models.demo_networks import cifar10_network, mnist_network

app = App()
MARKS = (3, 10, 20, 50, 100, 200, 500, 1000, 2000)


@dataclass(frozen=True)
class Row:
    """`budgets` are with the surrogate and without."""

    method: ea.Method
    budgets: tuple[int, int]
    options: dict[str, Any] = field(default_factory=dict)
    named: bool = True
    photos: int | None = None


ROWS = {
    "linf": Row(ea.Linf("4/255"), (100, 200)),
    "unnamed": Row(ea.Linf("4/255"), (50, 0), named=False),
    "l2": Row(ea.L2(3), (100, 200)),
    "pixels": Row(ea.Pixel(50), (200, 200)),
    "patch": Row(ea.Patch(20), (200, 200)),
    "labels": Row(ea.L2(3), (200, 200), {"access": "label"}),
    "least": Row(ea.L2(200, shrink=True), (200, 200), {"access": "label"}, photos=10),
    "targeted": Row(ea.Linf("16/255"), (200, 1000), {"target": "random"}, photos=15),
}


class Shuffled(nn.Module):
    """Without this, classes that have no names would still be matched by their numbers."""

    def __init__(self, network: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).roll(333, 1)


def with_its_own_classes(backbone: ea.Model, images: Tensor, labels: Tensor) -> ea.Model:
    """A timm network whose head is fitted afresh, as in transfer learning."""
    network: Any = backbone.network
    network.reset_classifier(0)
    backbone = replace(backbone, classes=Classes())
    with torch.no_grad():
        features = torch.cat([backbone(part) for part in images.split(16)])
    head = nn.Linear(features.shape[1], int(labels.max()) + 1)
    optimiser = torch.optim.AdamW(head.parameters(), 0.01, weight_decay=0.1)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.cross_entropy(head(features), labels).backward()
        optimiser.step()
    return replace(backbone, network=nn.Sequential(network, head))


def line(name: str, result: ea.Result) -> list[object]:
    def cell(mark: int) -> str:
        if result.method.shrink:
            return f"{result.distance_within(mark).median():.3g}"
        return f"{100 * result.success_within(mark):.0f}"

    cells = [cell(mark) if mark <= result.settings["budget"] else "" for mark in MARKS]
    seconds = f"{result.seconds:.0f} ({result.surrogate_seconds:.0f})"
    return [name, *cells, int(result.queries.sum()), result.surrogate_passes, seconds]


def gfcs_line(victim: ea.Model, surrogates: list[ea.Model], images: Tensor, labels: Tensor) -> list:
    began, row = time.perf_counter(), ROWS["l2"]
    model, *others = (Plain(m).to(memory_format=torch.channels_last) for m in (victim, *surrogates))
    torch.manual_seed(0)
    budget, eps = row.budgets[0], row.method.threat.bound
    costs = torch.tensor([
        queries_to_fool(model, others, image[None].to(model.device) / 255, int(label), eps, budget)
        for image, label in zip(images, labels, strict=True)
    ])  # fmt: skip
    cells = [f"{100 * (costs <= m).float().mean():.0f}" if m <= budget else "" for m in MARKS]
    queries = int(costs.clamp(max=budget).sum())
    return ["l2, GFCS", *cells, queries, "", f"{time.perf_counter() - began:.0f}"]


@app.command
def photos(
    images: str,
    /,
    *,
    victim: str = "timm:resnet18.a1_in1k",
    surrogate: tuple[str, ...] = ("timm:mobilenetv3_large_100.ra_in1k",),
    rows: tuple[str, ...] = (*ROWS, "gfcs"),
    every: int = 4,
    own_classes: int = 0,
    passes: int | None = None,
    blind: bool = True,
) -> None:
    """The share (%) of the correct photos fooled within so many queries, or the median distance.

    Args:
        every: Take only every so many-th photo.
        own_classes: Give the victim a new head, fitted on so many of the images, which are then
            left out.
        passes: The dial, `surrogate_passes`.
        blind: Also run each row without a surrogate.
    """
    model, surrogates = ea.load_model(victim), list(map(ea.load_model, surrogate))
    pixels, labels = ea.load_images(images, model)
    if own_classes:
        model = with_its_own_classes(model, pixels[:own_classes], labels[:own_classes])
    pixels, labels = pixels[own_classes::every], labels[own_classes::every]
    correct = ea.attack(model, pixels, labels, budget=1).correct
    pixels, labels = pixels[correct], labels[correct]
    unnamed = [replace(s, network=Shuffled(s.network), classes=Classes()) for s in surrogates]
    lines = []
    for name in rows:
        if name == "gfcs":
            lines.append(gfcs_line(model, surrogates, pixels, labels))
            continue
        row = ROWS[name]
        subject = model, pixels[: row.photos], labels[: row.photos], row.method
        result = ea.attack(
            *subject, row.budgets[0], **row.options,
            surrogate=surrogates if row.named else unnamed, surrogate_passes=passes,
        )  # fmt: skip
        lines.append(line(name, result))
        if blind and row.budgets[1]:
            lines.append(line(f"{name}, blind", ea.attack(*subject, row.budgets[1], **row.options)))
    headings = (f"{len(pixels)} photos", *MARKS, "Queries", "Passes", "Seconds (on surrogates)")
    print_table(headings, lines)


@app.command
def useless(
    subjects: Annotated[Subjects, Parameter(name="*")],
    *,
    pixels: int = 5,
    side: int = 4,
    seeds: int = 3,
) -> None:
    """The share (%) fooled within 100 and 1,000 queries: blind, and with random weights."""
    lines = []
    for name, model, images, labels in subjects:
        torch.manual_seed(1)
        random = (mnist_network if images.shape[1] == 1 else cifar10_network)()
        linf, l2 = (MEMBERS[name].linf, MEMBERS[name].l2) if name in MEMBERS else ("76/255", 2)
        for method in (ea.Linf(linf), ea.L2(l2), ea.Pixel(pixels), ea.Patch(side)):
            attack, figures = partial(ea.attack, model, images, labels, method), []
            for seed, surrogate in product(range(seeds), (None, random)):
                result = attack(seed=seed, surrogate=surrogate)
                figures.append(
                    [*(100 * s for s in result.success_within([100, 1000])), result.seconds]
                )
            means = torch.tensor(figures).view(seeds, 2, -1).mean(0).T.flatten()
            lines.append([name, method.threat, *(f"{mean:.1f}" for mean in means)])
    pairs = (f"{what}{kind}" for what in ("100", "1,000", "Seconds") for kind in ("", ", random"))
    print_table(("Network", "Threat", *pairs), lines)


if __name__ == "__main__":
    app()
