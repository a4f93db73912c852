"""Fooling images per second, beside the bare model and the same search on stock DEAP lists.

python scripts/benchmark_fooling.py MODEL --shape 1x28x28
"""

import random
from dataclasses import replace

import torch
from benchmarking import BareRate, Plain, now, print_table
from cyclopts import run
from deap import base, tools

import evo_attack as ea
from evo_attack.image_format import Shape


@torch.no_grad()
def stock_deap_rate(model: Plain, shape: Shape, children: int, generations: int) -> float:
    """Lists and DEAP's own operator, with each generation sent to the model as one batch."""
    toolbox = base.Toolbox()
    toolbox.register("mutate", tools.mutPolynomialBounded, eta=15, low=0.0, up=1.0, indpb=0.1)
    genes = shape[0] * shape[1] * shape[2]
    brood = [tools.initRepeat(list, random.random, genes) for _ in range(children)]
    elites: dict[int, tuple[float, list[float]]] = {}
    began = now()
    for _ in range(generations):
        scores = model(torch.tensor(brood, device=model.device).view(-1, *shape)).log_softmax(1)
        for cell, (score, child) in enumerate(
            zip(*(v.tolist() for v in scores.max(0)), strict=True)
        ):
            if cell not in elites or score > elites[cell][0]:
                elites[cell] = score, brood[child]
        parents = tools.selRandom([genome for _, genome in elites.values()], children)
        brood = [toolbox.mutate(list(parent))[0] for parent in parents]
    return children * generations / (now() - began)


def main(
    model: str,
    /,
    *,
    shape: str | None = None,
    children: int = 200,
    generations: int = 100,
    deap: bool = True,
) -> None:
    loaded = ea.load_model(model, shape=shape)
    assert loaded.shape, "Give --shape."
    bare, rates = BareRate(loaded, loaded.shape), {}
    for encoding in (ea.Direct.paper(), ea.CPPN.paper()):
        paused = bare.seconds
        encoding = replace(encoding, children=children)
        fooled = ea.fool(loaded, None, encoding, generations=generations, progress=bare)
        rates[encoding.name] = fooled.queries / (fooled.seconds - bare.seconds + paused)
    if deap:
        rates["direct, stock DEAP lists"] = stock_deap_rate(
            Plain(loaded), loaded.shape, children, 10
        )
    print(f"{model} on {bare.model.device}; the bare model does {bare.rate:,.0f} a second")
    print_table(
        ["Encoding", "Per second", "Of bare"],
        [(name, f"{rate:,.0f}", f"{rate / bare.rate:.0%}") for name, rate in rates.items()],
    )


if __name__ == "__main__":
    run(main)
