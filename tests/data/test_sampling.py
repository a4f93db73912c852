import csv
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import evo_attack as ea
from evo_attack.data.pictures import save_png
from evo_attack.testing.toys import Linear

LABELS = torch.arange(4).repeat_interleave(torch.tensor([50, 30, 15, 5]))
# Each image holds its own place.
IMAGES = torch.arange(100, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 3, 8, 8)


def files(folder, name_of):
    for place, (image, label) in enumerate(zip(IMAGES, LABELS.tolist(), strict=True)):
        path = folder / name_of(place, label)
        path.parent.mkdir(exist_ok=True)
        save_png(image, path)
    return folder


def table(folder):
    files(folder, lambda place, _: f"{place}.png")
    rows = (f"{place}.png,{label}\n" for place, label in enumerate(LABELS.tolist()))
    (folder / "labels.csv").write_text("".join(rows))
    return folder / "labels.csv"


def archive(folder):
    np.savez_compressed(folder / "set.npz", images=IMAGES, labels=LABELS)
    return folder / "set.npz"


class WithTargets(TensorDataset):
    targets = LABELS.tolist()


SOURCES = {
    "class folders": lambda folder: (files(folder, lambda at, label: f"{label}/{at}.png"), None),
    "flat folder": lambda folder: (table(folder).parent, None),
    "labels file": lambda folder: (table(folder), None),
    "npz": lambda folder: (archive(folder), None),
    "tensor": lambda _: (IMAGES, LABELS),
    "floats, channels last": lambda _: (IMAGES.permute(0, 2, 3, 1).numpy() / 255, LABELS),
    "list": lambda _: (list(IMAGES), LABELS),
    "dataset": lambda _: (TensorDataset(IMAGES, LABELS), None),
    "dataset with targets": lambda _: (WithTargets(IMAGES, LABELS), None),
    "loader": lambda _: (DataLoader(TensorDataset(IMAGES, LABELS), 7), None),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_limit_is_a_seeded_sample_in_the_classes_proportions(kind, tmp_path):
    given, labels = SOURCES[kind](tmp_path)

    def places(**options):
        images, taken = ea.load_images(given, labels=labels, **options)
        assert torch.equal(LABELS[images[:, 0, 0, 0].long()], taken)
        return images[:, 0, 0, 0].tolist()

    assert Counter(LABELS[places(limit=20)].tolist()) == {0: 10, 1: 6, 2: 3, 3: 1}
    assert LABELS[places(limit=4)].tolist() == [0, 1, 2, 3]
    assert places(limit=20) == places(limit=20) != places(limit=20, seed=1)
    assert set(places(limit=20)) < set(places(limit=40))
    assert places(first=20) == list(range(20)) and places(limit=500) == list(range(100))
    result = ea.attack(Linear(), given, labels, budget=1, seed=1, limit=20)
    assert result.index.tolist() == places(limit=20, seed=1)


def test_unlabelled_images_are_sampled_from_end_to_end():
    places = ea.load_images(IMAGES, limit=10)[0][:, 0, 0, 0]
    assert (places // 10).tolist() == list(range(10))


def test_predicted_labels_still_sample_each_subfolder(tmp_path):
    files(tmp_path, lambda place, label: f"kind {label}/{place}.png")
    places = ea.load_images(tmp_path, labels="predicted", limit=4)[0][:, 0, 0, 0]
    assert LABELS[places.long()].tolist() == [0, 1, 2, 3]


def test_targets_and_tables_follow_the_sampled_images(tmp_path):
    targets = (LABELS + 1 + torch.arange(100) % 3) % 4
    options = {"target": targets, "limit": 9, "out": tmp_path}
    result = ea.compare(Linear(), IMAGES, LABELS, [ea.FGSM()], **options).trials[0].result
    assert torch.equal(result.targets, targets[result.index])
    with (tmp_path / "worst-case.csv").open(encoding="utf-8-sig") as file:
        assert [int(row["index"]) for row in csv.DictReader(file)] == result.index.tolist()


def test_a_verdict_says_which_classes_it_covers(command):
    arguments = ("fgsm", "demo:mnist", "demo:mnist")
    assert "all 10 classes" in command(*arguments, "--limit", 10)[1]
    printed = command(*arguments, "--first", 3)[1]
    assert "3 of 10 classes (1, 2, 7)" in printed and "says nothing about the others" in printed
    assert command(*arguments, "--first", 3, "--limit", 3)[0] == 2
