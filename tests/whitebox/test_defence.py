import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import evo_attack as ea
from evo_attack.models.growing import add_class
from evo_attack.storage import checkpoints
from evo_attack.testing.toys import SHAPE, Linear, convolutional, random_images

BRIEF = ea.Training(
    "fooling", epochs=1, batch_size=16, judging_steps=1, rounds=2, fooling_budget=40, fooling_runs=2
)
DATA = random_images(55), torch.arange(55) % 4


def test_a_defended_network_rejects_fooling_images_and_still_reads_digits():
    method = replace(BRIEF, epochs=8, rounds=1, fooling_budget=1500, fooling_runs=1)
    trained = ea.train("demo:mnist", "demo:mnist", method=replace(method, learning_rate=0.002))
    assert trained.model.class_names[10:] == ("fooling image",)
    unseen = ea.fool_many("demo:mnist", seeds=range(7, 10), confidence=0.99)
    rejected = trained.model(torch.cat([run.images for run in unseen])).argmax(1) == 10
    assert rejected.sum() >= 24
    images, labels = ea.load_images("demo:mnist")
    assert (trained.model(images).argmax(1) == labels).float().mean() > 0.93
    lines = {(line["round"], line["encoding"]): line for line in trained.rounds}
    assert lines[0, "shapes"]["fooled"] == 10 == lines[1, "gradient"]["fooled"]
    assert lines[1, "cppn"]["fooled"] < lines[0, "cppn"]["fooled"]
    assert ea.fool(trained.model, budget=30).classes.tolist() == list(range(10))


@pytest.mark.parametrize("stop_at", ["cppn images after round 1", "epoch 2"])
def test_an_interrupted_defence_goes_on_to_the_same_result(tmp_path, monkeypatch, stop_at):
    def stop(progress):
        if stop_at in progress.status:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    network = convolutional()
    unbroken = ea.train(network, *DATA, BRIEF)
    with pytest.raises(KeyboardInterrupt):
        ea.train(network, *DATA, BRIEF, out=tmp_path, progress=stop)
    for _ in range(2):  # a finished run is only read
        resumed = ea.train(network, *DATA, BRIEF, out=tmp_path)
        assert resumed.rounds == unbroken.rounds
        assert torch.equal(resumed.model(DATA[0]), unbroken.model(DATA[0]))
    assert ea.load_result(tmp_path).rounds == unbroken.rounds and network[5].out_features == 4
    assert "inconclusive" in [note.code for note in resumed.notes]
    assert "Fooling by round" in (tmp_path / "report.html").read_text()


def test_a_trained_folder_can_be_defended_and_then_defended_further(command):
    ea.train(convolutional(), *DATA, ea.Training("plain", epochs=1, final_images=0), out="plain")
    ea.train("plain", *DATA, replace(BRIEF, rounds=1), out="once")
    twice = ea.train("once", *DATA, replace(BRIEF, rounds=1))
    assert twice.model(DATA[0]).shape == (55, 5) and twice.rounds[0]["searches"] == 8


def test_the_command(command):
    words = "--mode fooling --rounds 1 --epochs 1 --fooling-budget 30 --limit 40 --out run"
    code, printed, _ = command("train", "demo:mnist", "demo:mnist", *words.split())
    assert code == 0 and "before" in printed and "Gradient ascent" in printed
    assert json.loads(command("check", "run", "--json")[1])["classes"] == 11


def test_the_layer_that_gives_the_scores_is_found_wherever_it_is_defined():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.unused = nn.Conv2d(4, 4, 8, bias=False), nn.Linear(3, 4)
            self.stem = nn.Conv2d(3, 4, 1)

        def forward(self, x):
            return self.head(self.stem(x)).flatten(1)

    model = ea.load_model(network := TwoHeads(), shape=SHAPE)
    before = model(DATA[0])
    add_class(network, lambda: model(DATA[0]))
    after = model(DATA[0])
    assert torch.allclose(after, torch.cat([before, before.mean(1, keepdim=True)], 1), atol=1e-5)
    assert len(network.unused.weight) == len(network.stem.weight) == 4


def test_a_network_that_cannot_grow_is_refused():
    one_output = nn.Sequential(nn.Flatten(), nn.Linear(192, 1))
    with pytest.raises(ea.InputError, match="a score per class"):
        ea.train(ea.load_model(one_output, outputs="logits"), DATA[0], DATA[1] % 2, BRIEF)
    with pytest.raises(ea.InputError, match="cannot be added"):
        ea.train(nn.Sequential(Linear(classes=8), nn.AvgPool1d(2)), *DATA, BRIEF)
