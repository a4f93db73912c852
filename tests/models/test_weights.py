"""Networks as people save them."""

import argparse
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import evo_attack as ea
from evo_attack.testing.toys import convolutional, random_images

IMAGES = random_images()
SOURCE = """
from torch import nn
from evo_attack.testing.toys import convolutional

class Net(nn.Module):
    def __init__(self, outputs=10):
        super().__init__()
        self.body, self.head = convolutional()[:5], nn.Linear(384, outputs)

    def forward(self, x):
        return self.head(self.body(x))

class Counted(Net):
    def __init__(self, num_classes):
        super().__init__(num_classes)

class Wide(Net):
    def __init__(self, width):
        super().__init__()

class Loaded(nn.Sequential):
    def __init__(self):
        super().__init__(*convolutional())

def wrapped():
    return nn.Sequential(nn.Identity(), Net())
"""


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(SOURCE)
    names = {}
    exec(SOURCE, names)
    network = names["Net"](4)
    network(IMAGES / 255)  # which moves its running statistics
    return network.eval()


def prefixed(state, prefix):
    return {prefix + name: value for name, value in state.items()}


def lightning(state):
    extras = {"hyper_parameters": argparse.Namespace(rate=0.1), "history": defaultdict(list, a=[1])}
    return extras | {
        "state_dict": prefixed(state, "model.") | {"criterion.weight": torch.ones(4)},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
        "best": np.float64(0.9),
    }


SAVERS = {
    "plain.pth": torch.save,
    "plain.safetensors": save_file,
    "parallel.pt": lambda state, path: torch.save(prefixed(state, "module."), path),
    "compiled.pt": lambda state, path: torch.save(prefixed(state, "module._orig_mod."), path),
    "epoch.pth.tar": lambda state, path: torch.save({"epoch": 3, "model_state_dict": state}, path),
    "lightning.ckpt": lambda state, path: torch.save(lightning(state), path),
}


@pytest.mark.parametrize("name", ["Net", "Counted", "wrapped"])
@pytest.mark.parametrize("file", SAVERS)
def test_weights_with_another_number_of_classes(trained, file, name):
    SAVERS[file](trained.state_dict(), file)
    model = ea.load_model(f"nets.py:{name}", weights=file)
    assert torch.equal(model(IMAGES), trained(IMAGES / 255))


def test_a_class_or_module_in_python_is_left_as_it_was(trained):
    torch.save(
        {"net": trained.state_dict(), "class_to_idx": {"d": 3, "a": 0, "b": 1, "c": 2}}, "w.pt"
    )
    mine = type(trained)()
    for given in (type(trained), mine):
        model = ea.load_model(given, weights="w.pt")
        assert torch.equal(model(IMAGES), trained(IMAGES / 255)) and model.class_names == (*"abcd",)
    assert mine.head.out_features == 10


def test_the_command_and_its_report_name_the_weights(trained, command, tmp_path):
    torch.save(trained.state_dict(), "best.pth")
    options = "--weights", "best.pth", "--shape", "3x8x8", "--labels", "predicted", "--first", 4
    assert command("pgd", "nets.py:Net", "demo:cifar10", *options, "--out", "run")[0] == 0
    assert "--weights=best.pth" in (tmp_path / "run" / "report.html").read_text()


def test_one_of_several_sets_must_be_named(trained):
    other = type(trained)(4).state_dict()
    torch.save({"model": other, "model_ema": trained.state_dict()}, "w.pt")
    torch.save(prefixed(other, "student.") | prefixed(trained.state_dict(), "teacher."), "x.pt")
    for file, key in (("w.pt", "model_ema"), ("x.pt", "teacher")):
        with pytest.raises(ea.InputError, match=f"Name one, as {file}:{key}"):
            ea.load_model("nets.py:Net", weights=file)
        model = ea.load_model("nets.py:Net", weights=f"{file}:{key}")
        assert torch.equal(model(IMAGES), trained(IMAGES / 255))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "head.bias"}, "lacks head.bias"),
        (lambda s: s | {"second.weight": torch.ones(2)}, "no place.*second.weight"),
        (lambda s: prefixed(s, "backbone.") | {"fc.weight": torch.ones(2)}, "no place.*fc.weight"),
        (lambda s: s | {"head.weight": torch.ones(4, 5)}, r"head.weight is \(4, 5\) there"),
        (lambda s: {"epoch": 1}, "holds no weights"),
    ],
)
def test_weights_that_do_not_fit_are_refused(trained, change, message):
    torch.save(change(trained.state_dict()), "w.pt")
    with pytest.raises(ea.InputError, match=message):
        ea.load_model("nets.py:Net", weights="w.pt")


class MakesAFolder:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return self.function, ("made",)


@pytest.mark.parametrize("function", [os.mkdir, os.makedirs])
def test_no_code_in_a_checkpoint_is_run(trained, function, tmp_path):
    torch.save({"model": trained.state_dict(), "hook": MakesAFolder(function)}, "w.pt")
    with pytest.raises(ea.InputError, match="never run"):
        ea.load_model("nets.py:Net", weights="w.pt")
    assert not (tmp_path / "made").exists()


def test_a_pickled_module_is_named_with_the_way_to_convert_it(trained):
    torch.save(convolutional(), "whole.pt")
    for spec, weights in (("whole.pt", None), ("nets.py:Net", "whole.pt")):
        with pytest.raises(ea.InputError, match=r"pickled module.*state_dict\(\)"):
            ea.load_model(spec, weights=weights)


def test_the_format_before_torch_1_6_is_named_with_the_way_to_convert_it(trained):
    torch.save(trained.state_dict(), "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(ea.InputError, match="before 1.6.*save it again"):
        ea.load_model("nets.py:Net", weights="old.pth")


def test_weights_alone_or_damaged(trained, tmp_path):
    torch.save(trained.state_dict(), "w.pth")
    with pytest.raises(ea.InputError, match="how to build its network.*--weights w.pth"):
        ea.load_model("w.pth")
    content = (tmp_path / "w.pth").read_bytes()
    for damaged in (content[:-100], b"", b"version https://git-lfs.github.com/spec/v1"):
        (tmp_path / "w.pth").write_bytes(damaged)
        with pytest.raises(ea.InputError, match="damaged|Cannot read the weights"):
            ea.load_model("nets.py:Net", weights="w.pth")


def test_a_class_without_weights_is_called_untrained(trained):
    with pytest.warns(ea.EvoAttackWarning, match="untrained"):
        assert "untrained" in ea.attack("nets.py:Net", IMAGES, budget=1).summary()["note_codes"]
    assert "untrained" in ea.check("nets.py:Net", IMAGES).summary()["finding_codes"]
    assert not ea.load_model("nets.py:Loaded").untrained
    with pytest.raises(ea.InputError, match="needs the arguments width"):
        ea.load_model("nets.py:Wide")


def test_a_hub_name_builds_the_network_and_downloads_nothing(trained, monkeypatch):
    from torchvision import models

    timm = pytest.importorskip("timm")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    images = random_images(2, (3, 224, 224))
    for spec, network in {
        "timm:mobilenetv3_small_050": timm.create_model("mobilenetv3_small_050", num_classes=3),
        "timm:test_resnet": timm.create_model("test_resnet", num_classes=3),
        "torchvision:squeezenet1_1": models.squeezenet1_1(num_classes=3),
        "torchvision:googlenet": models.googlenet(
            num_classes=3, transform_input=True, aux_logits=False, init_weights=False
        ),
    }.items():
        torch.save(network.eval().state_dict(), "tuned.pth")
        model = ea.load_model(spec, weights="tuned.pth")
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (model.mean, model.std))
        assert torch.allclose(model(images), network((images / 255 - mean) / std), atol=1e-6)
        assert model.class_names == ()


@pytest.mark.parametrize("method", [ea.PGD(0.1), ea.Linf(0.1)])
@pytest.mark.parametrize("kind", ["scripted", "traced", "frozen"])
def test_torchscript(kind, method):
    model, network = (
        ea.load_model(Path(__file__).parent / f"torchscript/{kind}.pt"),
        convolutional().eval(),
    )
    assert torch.allclose(model(IMAGES), network(IMAGES / 255), atol=1e-5)
    saved, eager = (ea.attack(own, IMAGES, None, method, 50) for own in (model, network))
    assert torch.equal(saved.success, eager.success) and saved.success.sum() >= 4
    assert hasattr(model.network, "training") == (kind != "frozen")


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2) / (255 if x.dtype == torch.uint8 else 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_a_channels_last_export(tmp_path, dtype):
    example, network = torch.zeros(6, 8, 8, 3, dtype=dtype), convolutional().eval()
    torch.export.save(torch.export.export(ChannelsLast(network), (example,)), tmp_path / "m.pt2")
    model = ea.load_model(tmp_path / "m.pt2")
    assert model.shape == (3, 8, 8)
    assert torch.allclose(model(IMAGES), network(IMAGES / 255), atol=1e-6)
