"""Every method as users call it: through Python and the command line, on one image and on many.

python scripts/benchmark_features.py MODEL IMAGES

gradient_peers.py says how to install the peers.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from benchmarking import BareRate, Plain, now, print_table, timed_command
from cyclopts import run
from racing import Race, fastest_peer
from torch import Tensor

import evo_attack as ea
from evo_attack.methods.base import Method
from evo_attack.models.session import Session

HEADINGS = (
    "Method", "Images", "Fooled", "Python s", "Outside", "Command s", "Outside", "Peak GB",
    "Fastest peer", "Its fooled", "Its time over ours",
)  # fmt: skip


@contextmanager
def model_clock() -> Iterator[list[float]]:
    """Collects the seconds of every pass through the model, forwards or backwards."""
    spans: list[float] = []

    def timed(function: Callable) -> Callable:
        def call(*arguments: object, **options: object) -> object:
            began = now()
            result = function(*arguments, **options)
            spans.append(now() - began)
            return result

        return call

    with ExitStack() as stack:
        for owner, name in ((Session, "_forward"), (torch.autograd, "grad"), (Tensor, "backward")):
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield spans


class Case:
    """One model and its images. The labels are the model's own predictions."""

    def __init__(self, spec: str, source: str, budget: int, linf: str, l2: float) -> None:
        self.spec, self.source, self.budget = spec, source, budget
        self.linf, self.l2 = linf, l2
        self.model = ea.load_model(spec)
        self.images, self.true_labels = ea.load_images(source, self.model, first=1000)
        self.plain, self.rate = Plain(self.model), BareRate(self.model, self.model.shape).rate
        if self.model.differentiable:  # their first use imports SciPy and torch's compiler
            ea.attack(self.model, self.images[:1], None, ea.LBFGS(), 5)
            torch.optim.AdamW(self.plain.parameters())

    def methods(self) -> dict[str, Any]:
        side = self.images.shape[2]
        pixels = 1 if side < 100 else 50
        methods = [ea.Pixel(pixels), ea.Linf(self.linf), ea.L2(self.l2), ea.Patch(side // 8)]
        methods += [kind(self.linf) for kind in (ea.FGSM, ea.PGD, ea.APGD)]
        methods += [ea.SparsePGD(pixels), ea.LBFGS()]
        methods += [ea.UniversalPatch(steps=self.budget // 4), ea.Shapes(), ea.Direct(), ea.CPPN()]
        named = {method.name: method for method in methods}
        named["train"] = ea.Training(epochs=1, batch_size=100 if side < 100 else 8, final_images=0)
        if self.model.differentiable:
            return named
        by_queries = ("pixel", "linf", "l2", "patch", "shapes", "direct", "cppn")
        return {name: named[name] for name in by_queries}

    def call(self, method: Any, chosen: slice, labels: Tensor) -> Any:
        images = self.images[chosen]
        if isinstance(method, ea.Training):
            return ea.train(self.model, images, self.true_labels[chosen], method)
        if isinstance(method, Method):
            return ea.attack(self.model, images, labels[chosen], method, self.budget)
        return ea.fool(self.model, None, method, self.budget * len(images))

    def words(self, name: str, method: Any, count: int) -> list[str]:
        usual = asdict(type(method)())
        own = [f"--{key}={value}" for key, value in asdict(method).items() if value != usual[key]]
        if isinstance(method, ea.Training):
            return ["train", self.spec, self.source, f"--first={count}", *own]
        if isinstance(method, Method):
            own += ["--labels=predicted", f"--first={count}", f"--budget={self.budget}"]
            return [name, self.spec, self.source, *own]
        return ["fool", self.spec, f"--encoding={name}", f"--budget={self.budget * count}"]

    def count_that_fits(self, name: str, seconds: float) -> int:
        """From ever larger trial runs, which are also the warm-up."""
        method, count = self.methods()[name], 10 if name == "train" else 2
        while True:
            labels, began = ea.attack(self.model, self.images[:count], budget=1).labels, now()
            self.call(method, slice(count), labels)
            fitting = min(len(self.images), int(count * seconds / (now() - began)))
            # The first few images cost far more each than later ones, which share their overhead.
            if fitting == len(self.images) or fitting < 3 * count:
                return max(count, fitting)
            count = min(4 * count, fitting)

    def row(self, name: str, count: int, alone: bool, patience: float, commands: bool) -> list:
        """With `alone`, each image has a call of its own, and the times are means."""
        method, images = self.methods()[name], self.images[:count]
        labels = ea.attack(self.model, images, budget=1).labels
        calls = [slice(at, at + 1) for at in range(count)] if alone else [slice(count)]
        results, inside, began = [], [], now()
        for chosen in calls:
            with model_clock() as spans:
                results.append(self.call(method, chosen, labels))
            inside.append(sum(spans))
        seconds = now() - began
        fooled = sum(int(getattr(result, "success", torch.zeros(1)).sum()) for result in results)
        row = [name, f"1, {count} times" if alone else count, "" if name == "train" else fooled]
        row += [f"{seconds / len(calls):.3f}", f"{1 - sum(inside) / seconds:.0%}", "", "", ""]
        if commands:
            took, peak, _ = timed_command(*self.words(name, method, 1 if alone else count))
            row[5:] = f"{took:.1f}", f"{1 - inside[0] / took:.0%}", f"{peak:.2f}"
        reached = torch.cat([getattr(result, "predicted", labels) for result in results])
        race = Race(self.plain, method, images, labels, alone, fooled, reached, self.budget)
        if fastest := patience and fastest_peer(race, patience * seconds):
            peer, finish = fastest
            ratio = f"{'over ' * finish.fell_short}{finish.seconds / seconds:.1f}"
            row += [peer, "" if finish.fooled is None else finish.fooled, ratio]
        print(*row, sep=" | ", file=sys.stderr)
        return row


def main(
    model: str,
    images: str,
    /,
    *,
    methods: tuple[str, ...] = (),
    budget: int = 100,
    linf: str = "8/255",
    l2: float = 0.5,
    seconds: float = 120,
    singles: int = 5,
    patience: float = 6,
    commands: bool = True,
) -> None:
    """A peer's time is to as many successes as ours; with gradients, to as many steps.

    Args:
        methods: By default all.
        seconds: "Many" is 1,000 images, or as many as our attack gets through in this time.
        singles: How many images are attacked alone, one after another.
        patience: A peer is stopped once it has taken so many times our time. 0 runs no peer.
        commands: Also time the command line, and take its peak memory.
    """
    case, rows = Case(model, images, budget, linf, l2), []
    for name in methods or case.methods():
        many = case.count_that_fits(name, seconds)
        row = partial(case.row, name, patience=patience, commands=commands)
        if singles and name not in ("universal-patch", "train"):  # which need several images
            rows.append(row(singles, alone=True))
        rows.append(row(many, alone=False))
    print(f"{model} on {case.plain.device}: {case.rate:,.0f} images a second, {budget} per image")
    print_table(HEADINGS, rows)


if __name__ == "__main__":
    run(main)
