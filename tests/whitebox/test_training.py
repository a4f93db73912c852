import json
import zipfile

import numpy as np
import pytest
import torch
from deap.tools import Logbook
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import evo_attack as ea
from evo_attack.randomness import derived_seed
from evo_attack.results.training_notes import training_notes
from evo_attack.storage import checkpoints
from evo_attack.testing.toys import convolutional, random_images


def two_features(count=600, seed=0):
    """One pixel gives the label loudly, 90% of the time; the others always, but by 5 levels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    images = (123 + 10 * labels).view(-1, 1, 1, 1).repeat(1, 1, 6, 6)
    images[:, 0, 0, 0] = 255 * (labels ^ (torch.rand(count, generator=generator) < 0.1))
    return images.byte(), labels


def linear():
    network = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    nn.init.zeros_(network[1].weight), nn.init.zeros_(network[1].bias)
    return ea.load_model(network, mean=0.5, std=0.1)


@pytest.mark.parametrize(
    ("mode", "clean", "robust"),
    [("plain", 0.99, None), *((m, 0.85, 0.85) for m in ("minmax", "fast", "mixed", "trades"))],
)
def test_adversarial_training_learns_the_robust_feature(mode, clean, robust):
    method = ea.Training(mode, eps=0.1, epochs=6, steps=3, learning_rate=0.03, final_images=0)
    trained = ea.train(linear(), *two_features(), method)
    summary = ea.attack(trained.model, *two_features(seed=1), ea.PGD(0.1, 10)).summary()
    assert summary["clean_accuracy"] >= clean
    assert summary["robust_accuracy"] >= robust if robust else summary["robust_accuracy"] < 0.1


SMALL = ea.Training("fast", epochs=3, batch_size=16, shift=1, mirror=True, final_images=0)
DATA = random_images(55), torch.arange(55) % 4


def weights(trained):
    return torch.cat(
        [value.flatten().float() for value in trained.model.network.state_dict().values()]
    )


def test_the_users_model_is_untouched():
    network, state = convolutional(), torch.get_rng_state()
    before = network[0].weight.clone()
    trained = ea.train(network, *DATA, SMALL)
    assert torch.equal(network[0].weight, before) and network.training
    assert not torch.equal(trained.model.network[0].weight, before)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("stop_at", [0.3, 0.6])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr(checkpoints, "INTERVAL", 0)

    def interrupt(progress):
        if progress.fraction > stop_at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ea.train(convolutional(), *DATA, SMALL, out=tmp_path, progress=interrupt)
    with pytest.raises(ea.InputError, match="seed was 0 and is now 1"):
        ea.train(convolutional(), *DATA, SMALL, seed=1, out=tmp_path)
    seen = []
    resumed = ea.train(convolutional(), *DATA, SMALL, out=tmp_path, progress=seen.append)
    unbroken = ea.train(convolutional(), *DATA, SMALL)
    assert seen[0].fraction > stop_at
    assert torch.equal(weights(resumed), weights(unbroken)) and resumed.history == unbroken.history


def test_what_is_saved_is_a_model_with_its_preprocessing_and_no_pickle(tmp_path):
    model = ea.load_model(convolutional(), mean=0.4, std=[0.2, 0.3, 0.4], class_names=list("abcd"))
    trained = ea.train(model, *DATA, SMALL, out=tmp_path)
    best = max(line["pgd_accuracy"] for line in trained.history)
    assert trained.summary()["pgd_accuracy"] == best
    for spec in (tmp_path, tmp_path / "model.pt2"):
        loaded = ea.load_model(spec)
        assert loaded.class_names == tuple("abcd") and loaded.shape == (3, 8, 8)
        saved, kept = (ea.attack(m, DATA[0], None, ea.FGSM()) for m in (loaded, trained.model))
        assert torch.allclose(saved.confidence, kept.confidence, atol=1e-4) and saved.overhead == {}
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        assert b'"use_pickle": true' not in b"".join(map(archive.read, archive.namelist()))
        assert not any(archive.read(name) for name in archive.namelist() if name.endswith(".pt"))


def test_a_data_loader_gives_the_images_that_it_samples():
    dataset = TensorDataset(DATA[0] / 255, DATA[1])
    expected = weights(ea.train(convolutional(), DATA[0][:40], DATA[1][:40], SMALL))
    sampled = DataLoader(dataset, 7, sampler=SubsetRandomSampler(range(40)))
    collated = DataLoader(
        dataset, 7, sampler=range(40), collate_fn=lambda b: torch.utils.data.default_collate(b)
    )
    for loader in (sampled, collated):
        assert torch.equal(weights(ea.train(convolutional(), loader, None, SMALL)), expected)


def test_torchvisions_mnist_from_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    raw = tmp_path / "datasets/MNIST/raw"
    raw.mkdir(parents=True)
    digits = random_images(5, (28, 28))
    for part in ("train", "t10k"):
        header = np.array([2051, 5, 28, 28], ">i4").tobytes()
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + digits.numpy().tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            np.array([2049, 5], ">i4").tobytes() + b"\3" * 5
        )
    images, labels = ea.load_images("torchvision:mnist-train")
    assert torch.equal(images[:, 0], digits) and labels.tolist() == [3] * 5


def test_label_leaking_and_collapse_are_flagged():
    history = Logbook()
    history.record(epoch=1, clean_accuracy=0.9, fgsm_accuracy=0.7, pgd_accuracy=0.6)
    history.record(epoch=2, clean_accuracy=0.9, fgsm_accuracy=0.95, pgd_accuracy=0.01)
    leaking, collapse = training_notes(history, 1, "fast", history[1], None)
    assert "Label leaking in epoch 2" in leaking and "1.0%" in leaking and "collapsed" in collapse


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda x: x, *DATA), "not a torch module"),
        ((convolutional(), DATA[0]), "needs labels"),
        ((convolutional(), DATA[0], DATA[1] + 1), "0 to 3"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ea.InputError, match=message):
        ea.train(*arguments)


def test_the_command(command):
    options = (
        "--mode",
        "fast",
        "--eps",
        0.1,
        "--epochs",
        1,
        "--judging-steps",
        2,
        "--final-images",
        2,
        "--out",
        "robust",
    )
    assert "1 (kept)" in command("train", "demo:mnist", "demo:mnist", *options)[1]
    code, printed, _ = command("fgsm", "robust", "demo:mnist", "--json")
    assert code == 0 and json.loads(printed)["clean_accuracy"] > 0.9


def test_zero_gradients_are_no_accuracy_under_attack():
    model = linear()
    model.network.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 99).round() / 99)
    method = ea.Training("plain", eps=0.3, epochs=3, learning_rate=0.03, judging_steps=2)
    summary = ea.train(model, *two_features(), method).summary()
    assert summary["clean_accuracy"] > 0.85 and summary["pgd_accuracy"] == 0
    assert summary["robust_accuracy"] == 0


def test_the_final_figure_sees_through_gradients_that_fool_pgd(tmp_path):
    class Misleading(nn.Sequential):
        def forward(self, x):
            return super().forward(x if self.training else 2 * x.detach() - x)

    model = ea.load_model(Misleading(*linear().network), mean=0.5, std=0.1)
    method = ea.Training("plain", eps=0.1, epochs=6, learning_rate=0.03)
    trained = ea.train(model, *two_features(), method, out=tmp_path)
    summary = trained.summary()
    assert summary["pgd_accuracy"] > 0.9 and summary["robust_accuracy"] == 0
    assert summary["final"]["judged"] == 30 and summary["before"]["clean_accuracy"] < 0.7
    assert trained.table()["epoch"] == list(range(7)) and len(trained.history) == 6
    assert ea.load_result(tmp_path).summary() == summary
    page = (tmp_path / "report.html").read_text()
    assert "to 0.0% (95% interval" in page and "before" in page


def test_training_that_only_loses_says_so():
    images, labels = two_features()
    images[:, 0, 0, 0] = 128  # what is left can be erased by 5 levels
    quick = {"eps": 0.3, "epochs": 3, "learning_rate": 0.03, "final_images": 10}
    plain = ea.train(linear(), images, labels, ea.Training("plain", **quick))
    assert plain.summary()["clean_accuracy"] == 1 and plain.notes == []
    held_out = torch.randperm(600, generator=torch.Generator().manual_seed(derived_seed(0, 0)))[:60]
    noise = (1 - labels).index_copy(0, held_out, labels[held_out])
    worse = ea.train(
        plain.model, images, noise, ea.Training("plain", **quick | {"epochs": 1, "batch_size": 10})
    )
    assert worse.summary()["before"]["clean_accuracy"] == 1
    assert "no_gain" in worse.summary()["note_codes"]
