"""The median of the least distances that fool, beside Foolbox's, whose images are floats.

python scripts/benchmark_distance.py gradients torchvision:mnist-test torchvision:cifar10-test
python scripts/benchmark_distance.py labels MODEL IMAGES
python scripts/benchmark_distance.py sparse MODEL IMAGES --pixels 3 --size 4

The first needs the zoo (zoo.py). All need: pip install foolbox
"""

import math
import sys
from contextlib import suppress
from functools import partial
from typing import Annotated

import foolbox
import torch
from benchmarking import Plain, now, print_table
from cyclopts import App, Parameter
from torch import Tensor, nn
from zoo import Subjects

import evo_attack as ea

MARKS, PEER_BUDGET = (100, 250, 500, 1000, 5000), 1000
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
            foolbox.attacks.LInfFMNAttack(steps=steps, max_stepsize=10),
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


class Tracking(nn.Sequential):
    """Notes, for one image, the least L2 distance that has fooled after each query."""

    def __init__(self, model: Plain, image: Tensor, label: int, target: int | None) -> None:
        super().__init__(model)
        self.image, self.label, self.target, self.least = image, label, target, [math.inf]

    def forward(self, images: Tensor) -> Tensor:
        scores = super().forward(images := images[: PEER_BUDGET + 1 - len(self.least)])
        classes = scores.argmax(1)
        fooled = classes != self.label if self.target is None else classes == self.target
        for distance in (images - self.image).flatten(1).norm(dim=1).where(fooled, torch.inf):
            self.least.append(min(self.least[-1], float(distance)))
        if len(self.least) > PEER_BUDGET:
            raise StopIteration
        return scores


@torch.no_grad()
def hop_skip_jump(
    model: Plain, images: Tensor, labels: Tensor, targets: Tensor | None, starts: Tensor | None
) -> Tensor:
    """(images, queries + 1) least distances. It is run one image at a time, to count exactly."""
    rows = []
    for at, label in enumerate(labels.to(model.device)):
        image, target = images[at, None].to(model.device) / 255, None
        goal, start = foolbox.criteria.Misclassification(label[None]), None
        if targets is not None and starts is not None:
            target, start = int(targets[at]), starts[at, None].to(model.device) / 255
            goal = foolbox.criteria.TargetedMisclassification(targets[at, None].to(model.device))
        tracking = Tracking(model, image, int(label), target).eval()
        torch.manual_seed(at)
        with suppress(StopIteration):
            wrapped = foolbox.PyTorchModel(tracking, (0, 1))
            foolbox.attacks.HopSkipJumpAttack().run(wrapped, image, goal, starting_points=start)
        rows.append(tracking.least)
    return torch.tensor(rows)


def label_rows(
    name: str, model: ea.Model, images: Tensor, labels: Tensor, count: int, budget: int, aim: bool
) -> list[list[object]]:
    every, classes = correct_ones(model, images, labels)
    images, labels, targets, starts = every[:count], classes[:count], None, None
    if aim:
        targets = (labels + 1) % (int(classes.max()) + 1)
        starts = torch.stack([every[classes == target][0] for target in targets])
    widest = math.sqrt(images[0].numel())
    run = partial(ea.attack, model, images, labels, target=targets)
    ours = run(ea.L2(widest, shrink=True), budget, access="label", starts=starts)
    began = now()
    theirs = hop_skip_jump(Plain(model), images, labels, targets, starts)
    costs = ours.seconds / int(ours.queries.sum()), (now() - began) / theirs.numel()
    by_gradients = run(ea.APGD(widest, "l2", shrink=True), 200).summary()["median_distance"]
    own = [f"{ours.distance_within(q).quantile(0.5):.2f}" if q <= budget else "" for q in MARKS]
    peer = [f"{theirs[:, q].quantile(0.5):.2f}" if q <= PEER_BUDGET else "" for q in MARKS]
    rows = [
        [name, "ours", *own, f"{1000 * costs[0]:.2f}", f"{by_gradients:.2f}"],
        ["", "HopSkipJump", *peer, f"{1000 * costs[1]:.2f}", ""],
    ]
    print(*rows, sep="\n", file=sys.stderr)
    return rows


@app.command
def labels(
    model: str, images: str, /, *, count: int = 50, budget: int = 1000, targeted: bool = False
) -> None:
    """The least L2 by labels alone, beside HopSkipJump's and that of 200 steps with gradients.

    Args:
        count: The first so many images that the model gets right.
        targeted: Aim at the next class, from the first correct image of it.
    """
    loaded = ea.load_model(model)
    data = ea.load_images(images, loaded, first=10 * count)
    rows = label_rows(model, loaded, *data, count, budget, targeted)
    print_table(["Model", "Attack", *MARKS, "ms a query", "With gradients"], rows)


@app.command
def sparse(model: str, images: str, /, *, pixels: int, size: int, count: int = 100) -> None:
    """The images fooled within 100 and 1,000 queries by labels alone, at random, and by scores."""
    loaded = ea.load_model(model)
    data = [
        part[:count]
        for part in correct_ones(loaded, *ea.load_images(images, loaded, first=2 * count))
    ]
    rows = []
    for kind, bound in ((ea.Pixel, pixels), (ea.Patch, size)):
        rows.append([kind(bound).threat, len(data[0])])
        for search, access in (("guided", "label"), ("random", "label"), ("guided", "scores")):
            result = ea.attack(loaded, *data, kind(bound, search), access=access)
            counts = (int(result.distance_within(q).isfinite().sum()) for q in (100, 1000))
            rows[-1].append(" / ".join(map(str, counts)))
    print_table(["Threat", "Images", "Labels", "Random", "Scores"], rows)


def median_distance(result: ea.Result) -> float:
    return float(result.distance.where(result.success, torch.inf).median())


if __name__ == "__main__":
    app()
