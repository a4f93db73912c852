import pytest
import torch
from deap.tools import mutPolynomialBounded
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from evo_attack.evolve import operators
from evo_attack.randomness import private_global_generators


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@given(size=st.integers(4, 30), seed=st.integers(0, 1000))
def test_partners_differ_from_each_other_and_from_the_member(size, seed):
    others = operators.distinct_others(seeded(seed), 3, size, 3)
    members = torch.stack([torch.arange(size).expand(3, size), *others]).sort(0).values
    assert (members.diff(dim=0) > 0).all() and members.max() < size


def test_partners_are_uniform():
    counts = operators.distinct_others(seeded(), 20_000, 5, 3)[2][:, 2].bincount() / 20_000
    assert torch.allclose(counts, torch.tensor([0.25, 0.25, 0, 0.25, 0.25]), atol=0.015)


def test_differential_mutation_adds_half_a_difference_to_a_third_member():
    children = operators.mutate_differential(torch.eye(6)[None], seeded())[0]
    assert (children.sort(1).values == torch.tensor([-0.5, 0, 0, 0, 0.5, 1])).all()
    assert (children.diagonal() == 0).all()


def test_a_child_competes_with_its_own_parent_only():
    parents, children = torch.tensor([[[1.0], [2.0]]]), torch.tensor([[[3.0], [4.0]]])
    genes, fitness = operators.select_pairwise(
        parents, torch.tensor([[0.0, 9.0]]), children, torch.tensor([[1.0, 8.0]])
    )
    assert genes.flatten().tolist() == [3, 2] and fitness.tolist() == [[1, 9]]


def test_gumbel_noise_draws_in_proportion():
    weights = torch.tensor([0.1, 0.3, 0.6])
    drawn = (weights.log() + operators.gumbel(seeded(), 20_000, 3)).argmax(1)
    assert torch.allclose(drawn.bincount() / 20_000, weights, atol=0.015)


def test_weighted_draws_follow_each_rows_odds():
    odds = torch.tensor([[1.0, 3, 6], [8, 1, 1]])
    drawn = operators.weighted_draw(odds, operators.uniform(seeded(), 2, 20_000))
    shares = torch.stack([row.bincount() / 20_000 for row in drawn])
    assert torch.allclose(shares, odds / 10, atol=0.015)


@pytest.mark.parametrize("rate", [0.02, 0.5, 1])
def test_every_place_is_chosen_independently_at_the_rate(rate):
    generator, hits = seeded(), torch.zeros(4000, 10)
    for row in hits:
        places = operators.chosen_places(generator, 10, rate)
        row[places[places < 10]] = 1
    assert torch.allclose(hits.mean(0), torch.tensor(float(rate)), atol=0.03)
    assert hits.sum(1).var() == pytest.approx(10 * rate * (1 - rate), rel=0.15)


def test_polynomial_mutation_has_deaps_distribution_away_from_the_bounds():
    parent = torch.full((40_000,), 128, dtype=torch.uint8)
    ours = operators.mutate_polynomial(parent, seeded(), 0.3, 15)
    with private_global_generators(seed=0):
        theirs = torch.tensor(mutPolynomialBounded(parent.tolist(), 15, 0, 255, 0.3)[0]).round()
    assert (parent == 128).all()
    assert abs((ours != 128).sum() - (theirs != 128).sum()) < 400
    assert ks_2samp(ours[ours != 128], theirs[theirs != 128]).pvalue > 0.01


@given(rate=st.floats(1e-6, 1), seed=st.integers(0, 1000))
def test_polynomial_mutation_stops_at_black_and_white(rate, seed):
    genes = torch.tensor([0, 255], dtype=torch.uint8).repeat(50)
    mutated = operators.mutate_polynomial(genes, seeded(seed), rate, index=200)
    assert (mutated.int() - genes).abs().max() < 40
