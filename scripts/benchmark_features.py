"""Every method as users call it: through Python and the command line, on one image and on many.

python scripts/benchmark_features.py MODEL IMAGES [MODEL IMAGES ...]

The peers need: pip install --no-deps torchattacks
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from benchmark_scale import timed_command
from benchmarking import BareRate, Plain, now, print_table
from cyclopts import run
from peers import PEERS, run_peer
from torch import Tensor

import evo_attack as ea
from evo_attack.methods import Method
from evo_attack.models.session import Session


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

    with (
        patch.object(Session, "scores", timed(Session.scores)),
        patch.object(torch.autograd, "grad", timed(torch.autograd.grad)),
    ):
        yield spans


def best_peer(plain: Plain, method: Method, images: Tensor, labels: Tensor, budget: int) -> str:
    """The torchattacks attack that fools the most, and of those the fastest."""
    import torchattacks

    outcomes = []
    for name in [name for name in PEERS.get(method.name, ()) if "torchattacks" in name]:
        began = now()
        fooled = run_peer(name, plain, method, images, labels, budget)[0].isfinite()
        outcomes.append((int(fooled.sum()), began - now()))
    if isinstance(method, ea.FGSM | ea.PGD):
        eps, began = method.bound / 255, now()
        one_step = isinstance(method, ea.FGSM)
        peer = (
            torchattacks.FGSM(plain, eps) if one_step else torchattacks.PGD(plain, eps, eps / 8, 40)
        )
        batches = zip((images / 255).split(64), labels.split(64), strict=True)
        fooled = sum(int((plain(peer(x, y)).argmax(1).cpu() != y).sum()) for x, y in batches)
        outcomes.append((fooled, began - now()))
    return f"{max(outcomes)[0]} in {-max(outcomes)[1]:.2f} s" if outcomes else ""


def main(*cases: str, budget: int = 100, seconds: float = 120, commands: bool = True) -> None:
    """The labels are the model's own predictions.

    Args:
        seconds: "Many" is 1,000 images, or as many as the model can answer for in this time.
        commands: Also time the command line, and take its peak memory.
    """
    for spec, source in zip(cases[::2], cases[1::2], strict=True):
        images = ea.load_images(source, spec, limit=1000)[0]
        shape = tuple(images.shape[1:])
        model, rows = ea.load_model(spec, shape=shape), []
        plain = Plain(model)
        many = min(len(images), max(2, int(seconds * BareRate(model, shape).rate / budget)))
        labels = ea.attack(model, images[:many], budget=1).labels
        size = max(2, shape[1] // 10)
        methods = [ea.Pixel(), ea.Linf(), ea.L2(), ea.Patch(size)]
        if model.differentiable:
            methods += [
                ea.FGSM(),
                ea.PGD(),
                ea.SparsePGD(),
                ea.LBFGS(),
                ea.UniversalPatch(steps=budget // 8),
            ]
        for method in [*methods, ea.Direct(), ea.CPPN()]:
            for count in (1 + isinstance(method, ea.UniversalPatch), many):
                if isinstance(method, Method):
                    call = partial(ea.attack, model, images[:count], labels[:count], method, budget)
                    words = [
                        method.name,
                        spec,
                        source,
                        "--labels=predicted",
                        f"--limit={count}",
                        f"--budget={budget}",
                    ]
                    words += [
                        f"--{k}={v}" for k, v in method.describe().items() if k in ("size", "steps")
                    ]
                else:
                    call = partial(ea.fool, model, None, method, budget * count)
                    words = [
                        "fool",
                        spec,
                        f"--encoding={method.name}",
                        f"--budget={budget * count}",
                    ]
                    words.append(f"--shape={','.join(map(str, shape))}")
                with model_clock() as spans:
                    result = call()
                row = [method.name, count, int(result.success.sum()), f"{result.seconds:.2f}"]
                row.append(f"{1 - sum(spans) / result.seconds:.0%}")
                row.append(best_peer(plain, method, images[:count], labels[:count], budget))
                rows.append(
                    row
                    + (
                        [f"{figure:.2f}" for figure in timed_command(*words)[:2]]
                        if commands
                        else []
                    )
                )
        print(f"{spec} on {plain.device}, {budget} queries per image")
        print_table(
            ["Method", "Images", "Fooled", "Python s", "Outside", "Peer", "Command s", "Peak GB"],
            rows,
        )


if __name__ == "__main__":
    run(main)
