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


def test_polynomial_mutation_has_deaps_distribution_away_from_the_bounds():
    ours = operators.mutate_polynomial(torch.full((40_000,), 0.5), seeded(), 0.3, 15)
    with private_global_generators(seed=0):
        theirs = torch.tensor(mutPolynomialBounded([0.5] * 40_000, 15, 0, 1, 0.3)[0])
    assert (ours != 0.5).float().mean() == pytest.approx(0.3, abs=0.01)
    assert ks_2samp(ours[ours != 0.5], theirs[theirs != 0.5]).pvalue > 0.01


@given(rate=st.floats(1e-6, 1), index=st.floats(-0.99, 100), seed=st.integers(0, 1000))
def test_polynomial_mutation_stays_in_range(rate, index, seed):
    genes = torch.tensor([0, 1, 0.5, -1e-6, 1 + 1e-6]).repeat(50)
    mutated = operators.mutate_polynomial(genes, seeded(seed), rate, index)
    assert ((mutated >= 0) & (mutated <= 1)).all()
