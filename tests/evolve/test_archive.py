import math

import torch

import evo_attack as ea
from evo_attack.evolve.archive import Archive, select_in_turn
from evo_attack.evolve.archive_evaluator import _exact_log_softmax


def test_every_child_is_offered_to_every_cell_and_must_be_strictly_better():
    archive = Archive(3, torch.device("cpu"))
    archive.offer(torch.tensor([10, 11]), torch.tensor([[1.0, 5, 2], [1, 4, 3]]).double())
    assert archive.genomes.tolist() == [10, 10, 11]
    archive.offer(torch.tensor([12]), torch.tensor([[2.0, 5, 4]]).double())
    assert archive.genomes.tolist() == [12, 10, 12] and archive.births.tolist() == [2, 0, 2]


def test_cells_take_turns():
    chosen = select_in_turn(torch.tensor([3, 5, 8]), 7, torch.Generator().manual_seed(0))
    assert sorted(chosen.unique(return_counts=True)[1].tolist()) == [2, 2, 3]


def test_single_precision_tells_near_certainties_apart():
    logits = torch.tensor([[lead, 0.0, -1.0] for lead in (5, 20, 21, 60)])
    expected = -(-logits[:, :1].double()).exp().mul(1 + math.exp(-1)).log1p()
    assert torch.allclose(_exact_log_softmax(logits)[:, :1].double(), expected, rtol=1e-5, atol=0)


def test_an_l2_bound_is_judged_to_the_last_level():
    originals = torch.zeros(2, 1, 100, 100, dtype=torch.uint8)
    changed = originals + 204
    changed[1, 0, 0, :2] = torch.tensor([203, 205])  # two squared levels too long
    assert ea.L2Threat(80).contains(originals, changed, 80, None).tolist() == [True, False]
