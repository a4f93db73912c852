"""Fooling images per second, beside the bare model and the same search on stock DEAP lists.

python scripts/benchmark_fooling.py MODEL --shape 1x28x28

The peers need: pip install neat-python
"""

import json
import math
import random
from collections import defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter
from itertools import product

import torch
from benchmarking import BareRate, Plain, now, print_table
from cyclopts import run
from deap import base, tools

import cppn
import evo_attack as ea
from cppn.population import INPUTS, OUTPUTS
from evo_attack.data.image_format import Shape


@torch.no_grad()
def stock_deap_rate(model: Plain, shape: Shape, children: int, generations: int) -> float:
    """Lists and DEAP's own operator, with each generation sent to the model as one batch."""
    toolbox = base.Toolbox()
    toolbox.register("mutate", tools.mutPolynomialBounded, eta=15, low=0.0, up=1.0, indpb=0.1)
    genes = shape[0] * shape[1] * shape[2]
    offspring = [tools.initRepeat(list, random.random, genes) for _ in range(children)]
    elites: dict[int, tuple[float, list[float]]] = {}
    began = now()
    for _ in range(generations):
        scores = model(torch.tensor(offspring, device=model.device).view(-1, *shape)).log_softmax(1)
        for cell, (score, child) in enumerate(
            zip(*(v.tolist() for v in scores.max(0)), strict=True)
        ):
            if cell not in elites or score > elites[cell][0]:
                elites[cell] = score, offspring[child]
        parents = tools.selRandom([genome for _, genome in elites.values()], children)
        offspring = [toolbox.mutate(list(parent))[0] for parent in parents]
    return children * generations / (now() - began)


def compare_renderers(side: int = 64, genomes: int = 400) -> None:
    """Pixels per second, against neat-python evaluating the same networks pixel by pixel."""
    from neat.activations import sin_activation
    from neat.nn import FeedForwardNetwork

    generator = torch.Generator().manual_seed(0)
    population = cppn.Population.minimal(genomes, 3, generator)
    for _ in range(50):
        population = cppn.mutate(population, generator)
    networks = []
    for index in range(10):
        links = defaultdict(list)
        for link in json.loads(cppn.to_json(population[index]))["connections"]:
            links[link["to"]].append((link["from"], link["weight"]))
        needed = set(OUTPUTS[3])
        order = list(
            TopologicalSorter({end: dict(into) for end, into in links.items()}).static_order()
        )
        for node in reversed(order):
            needed.update(dict(links[node]) if node in needed else ())
        nodes = [
            (n, sin_activation, sum, 0.0, 1.0, links[n]) for n in order if n in needed - set(INPUTS)
        ]
        networks.append(FeedForwardNetwork(list(INPUTS), list(OUTPUTS[3]), nodes))
    steps = [2 * step / side - 1 for step in range(side)]
    began = now()
    for network, x, y in product(networks, steps, steps):
        network.activate((x, y, math.hypot(x, y), 1.0))
    theirs = len(networks) * side**2 / (now() - began)
    cppn.render(population, side, side)
    began = now()
    cppn.render(population, side, side)
    ours = genomes * side**2 / (now() - began)
    print(
        f"Pixels a second: ours {ours:,.0f}, neat-python {theirs:,.0f}, ratio {ours / theirs:.0f}"
    )


def main(
    model: str,
    /,
    *,
    shape: str | None = None,
    children: int = 200,
    generations: int = 100,
    peers: bool = True,
) -> None:
    loaded = ea.load_model(model, shape=shape)
    assert loaded.shape, "Give --shape."
    bare, rates = BareRate(loaded, loaded.shape), {}
    for encoding in (ea.Direct.paper(), ea.CPPN.paper()):
        paused = bare.seconds
        encoding = replace(encoding, children=children)
        fooled = ea.fool(loaded, None, encoding, generations=generations, progress=bare)
        rates[encoding.name] = fooled.queries / (fooled.seconds - bare.seconds + paused)
    if peers:
        compare_renderers()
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
