import colorsys
import json
import math
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cppn

NAIVE = {
    "sine": math.sin,
    "sigmoid": lambda v: math.tanh(v / 2),
    "gaussian": lambda v: math.exp(-v * v),
    "linear": lambda v: max(-1, min(1, v)),
}


def grown(channels=3, count=12, steps=25, seed=0, rates=None, **options):
    generator = torch.Generator().manual_seed(seed)
    population = cppn.Population.minimal(count, channels, generator, **options)
    for _ in range(steps):
        population = cppn.mutate(population, generator, rates)
    return population


def naive_pixel(genome, x, y):
    inputs = {"x": x, "y": y, "distance": math.hypot(x, y), "bias": 1}

    @cache
    def value(name):
        if name in inputs:
            return inputs[name]
        links = [link for link in genome["connections"] if link["to"] == name]
        return NAIVE[genome["nodes"][name]](sum(k["weight"] * value(k["from"]) for k in links))

    if genome["channels"] == 1:
        return [abs(value("grey"))]
    return colorsys.hls_to_rgb(*(abs(value(name)) for name in ("hue", "lightness", "saturation")))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("steps", [0, 8, 60])
def test_the_renderer_agrees_with_a_naive_evaluator(channels, steps):
    population = grown(channels, count=30, steps=steps)
    pictures = cppn.render(population, 7, 10)
    expected = [
        [
            [
                naive_pixel(genome, (column + 0.5) / 5 - 1, (row + 0.5) / 3.5 - 1)
                for column in range(10)
            ]
            for row in range(7)
        ]
        for genome in (json.loads(cppn.to_json(population[index])) for index in range(30))
    ]
    error = pictures.permute(0, 2, 3, 1) - 255 * torch.tensor(expected, dtype=torch.float64)
    assert error.abs().max() < 0.75 and pictures.float().std((2, 3)).mean() > 5


def test_a_picture_depends_on_neither_its_company_nor_the_memory_allowed():
    population = grown()
    together = cppn.render(population, 33, 21)
    assert torch.equal(together, cppn.render(population, 33, 21, working_values=1))
    assert torch.equal(together[5:6], cppn.render(population[5], 33, 21))


def test_every_size_shows_the_same_pattern():
    population = grown()
    assert torch.equal(
        cppn.render(population, 8, 16), cppn.render(population, 24, 48)[..., 1::3, 1::3]
    )


def test_genomes_start_minimal_and_grow_at_the_papers_rates():
    start, children = grown(count=4000, steps=0), grown(count=4000, steps=1)
    assert (start.hidden_nodes == 0).all() and (start.connections == 12).all()
    assert children.hidden_nodes.float().mean() == pytest.approx(0.5, abs=0.03)
    changed = (children.weight != start.weight)[:, :12].float().mean()
    assert changed == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("rate", "nodes", "connections"),
    [
        ("add_node", 1, 1),
        ("delete_node", -1, None),
        ("add_connection", 0, 1),
        ("delete_connection", 0, -1),
    ],
)
def test_each_structural_change(rate, nodes, connections):
    nothing = dict.fromkeys(cppn.Rates.__annotations__, 0)
    parents = grown(count=200, steps=12, rates=cppn.Rates(**nothing | {"add_node": 1}))
    children = cppn.mutate(
        parents, torch.Generator().manual_seed(1), cppn.Rates(**nothing | {rate: 1})
    )
    assert (parents.hidden_nodes == 12).all() and (children.hidden_nodes == 12 + nodes).all()
    change = (children.connections - parents.connections).float().mean()
    assert change == pytest.approx(connections or -2, abs=0.1)


@given(seed=st.integers(0, 10**6), channels=st.sampled_from([1, 3]), room=st.integers(0, 8))
def test_genomes_stay_acyclic_and_survive_a_file(seed, channels, room):
    population = grown(channels, count=3, steps=30, seed=seed, max_hidden=room)
    for index in range(3):
        text = cppn.to_json(population[index])
        links = [(link["from"], link["to"]) for link in json.loads(text)["connections"]]
        assert len(set(links)) == len(links)
        loaded = cppn.from_json(text)  # which refuses cycles and dangling connections
        assert torch.equal(cppn.render(loaded, 9, 9), cppn.render(population[index], 9, 9))
    generator = torch.Generator().manual_seed(seed)
    for _ in range(10):
        loaded = cppn.mutate(loaded, generator)
    assert cppn.from_json(cppn.to_json(loaded)).connections == loaded.connections


FORMAT_1 = {
    "format": 1,
    "channels": 1,
    "nodes": {"grey": "linear", "h0": "linear"},
    "connections": [
        {"from": "x", "to": "h0", "weight": 1},
        {"from": "h0", "to": "grey", "weight": 0.8},
    ],
}


def test_format_1_keeps_opening(tmp_path):
    (tmp_path / "genome.json").write_text(json.dumps(FORMAT_1), encoding="utf-8-sig")
    assert cppn.render(cppn.load(tmp_path / "genome.json"), 1, 4).flatten().tolist() == [
        153,
        51,
        51,
        153,
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2"),
        ({"channels": 3}, "'hue' is missing"),
        ({"nodes": {"grey": "cosine"}}, "'cosine'"),
        ({"nodes": dict.fromkeys(range(2000), "sine")}, "1024 nodes"),
        ({"connections": [{"from": "h0", "to": "h0", "weight": 1}]}, "cycle"),
        ({"connections": [{"from": "h0", "to": "x", "weight": 1}]}, "from 'h0' to 'x'"),
        ({"connections": [{"from": "x", "to": "h0", "weight": math.nan}]}, "nan"),
        ({"connections": 3}, "not laid out"),
    ],
)
def test_a_bad_genome_names_its_fault(change, message):
    with pytest.raises(cppn.GenomeError, match=message):
        cppn.from_json(json.dumps(FORMAT_1 | change))


def test_a_tiled_genome_draws_mirrored_tiles_and_keeps_them_in_its_file():
    plain = grown()
    tiled = cppn.Population(plain.channels, **plain.arrays(), tiles=2)
    half = cppn.render(plain, 16, 8)
    assert torch.equal(cppn.render(tiled, 32, 32), torch.cat([half, half.flip(3)], 3).tile(2, 2))
    assert [json.loads(cppn.to_json(own[0]))["format"] for own in (plain, tiled)] == [1, 2]
    assert cppn.from_json(cppn.to_json(tiled[0])).tiles == 2


@pytest.mark.parametrize("channels", [1, 3])
def test_a_nudge_is_one_change_and_as_small_as_its_step(channels):
    generator = torch.Generator().manual_seed(0)
    genomes = cppn.Population.soft(20, channels, generator, max_hidden=6)

    def nudged(change, step=0.01):
        return cppn.nudge(genomes, generator, *torch.tensor([[change, step, 6]] * 20).T)

    def hidden(population):
        return set((population.activation[:, population.first_hidden :] >= 0).sum(1).tolist())

    for size in range(1, 7):
        before, genomes = cppn.render(genomes, 9, 9).float(), nudged(cppn.GROW)
        assert hidden(genomes) == {size}
        assert 0 < (cppn.render(genomes, 9, 9) - before).abs().mean() < 1
    assert hidden(nudged(cppn.GROW)) == hidden(nudged(cppn.PRUNE)) == {5}
    assert (nudged(cppn.WEIGHT).weight != genomes.weight).sum(1).tolist() == [1] * 20
    saved = cppn.from_json(cppn.to_json(genomes[0]))
    assert torch.equal(cppn.render(saved, 9, 9), cppn.render(genomes[0], 9, 9))
