import torch

from evo_attack.evolve.archive import Archive, select_in_turn


def test_every_child_is_offered_to_every_cell_and_must_be_strictly_better():
    archive = Archive(3, torch.device("cpu"))
    archive.offer(torch.tensor([10, 11]), torch.tensor([[1.0, 5, 2], [1, 4, 3]]).double())
    assert archive.genomes.tolist() == [10, 10, 11]
    archive.offer(torch.tensor([12]), torch.tensor([[2.0, 5, 4]]).double())
    assert archive.genomes.tolist() == [12, 10, 12] and archive.births.tolist() == [2, 0, 2]


def test_cells_take_turns():
    chosen = select_in_turn(torch.tensor([3, 5, 8]), 7, torch.Generator().manual_seed(0))
    assert sorted(chosen.unique(return_counts=True)[1].tolist()) == [2, 2, 3]
