import sys

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import convolutional, random_images

FACTORIES = """
import torch
from neighbour import CLASSES

def build():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, CLASSES))

ready = build()

def predict(images):
    return ready(images)

def broken():
    raise KeyError("weights")

def nothing():
    return None
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "neighbour.py").write_text("CLASSES = 3")
    (tmp_path / "my_nets.py").write_text(FACTORIES)
    (tmp_path / "torn.pt2").write_text("not a program")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "spec", ["my_nets.py:build", "my_nets:build", "my_nets.py:ready", "my_nets.py:predict"]
)
def test_factories(project, spec):
    state = torch.get_rng_state()
    assert ea.attack(spec, random_images(), None, ea.Pixel(5), 50).success.any()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("my_nets.py:bild", "no 'bild'. It defines: build"),
        ("my_nets.py:broken", "KeyError: 'weights'"),
        ("my_nets.py:nothing", "not None"),
        ("absent.py:build", "does not exist"),
        ("absent.module:build", "No module named"),
        ("my_nets.py", "file.py:factory"),
        ("weights.pth", "does not exist"),
        ("torn.pt2", "torch.export.save"),
        ("demo:imagenet", "cifar10, mnist"),
        ("torchvision:resnet19", "Unknown model"),
        ("torchvision:fcn_resnet50", "not an image classifier"),
    ],
)
def test_a_bad_spec_names_its_cause(project, spec, message):
    with pytest.raises(ea.InputError, match=message):
        ea.load_model(spec)


@pytest.mark.parametrize(
    "options",
    [{"shape": "32x32"}, {"shape": (32, 32, 3)}, {"std": 0}, {"mean": "a"}, {"outputs": "odds"}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ea.InputError, match=next(iter(options))):
        ea.load_model(convolutional(), **options)


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ea.InputError, match="pip install timm"):
        ea.load_model("timm:resnet18")


@pytest.mark.parametrize("dynamic", [True, False])
def test_exported_programs(tmp_path, dynamic):
    network, images = convolutional().eval(), random_images()
    shapes = ({0: torch.export.Dim("batch")},) if dynamic else None
    program = torch.export.export(network, (torch.zeros(4, 3, 8, 8),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    model = ea.load_model(tmp_path / "model.pt2")
    result = ea.attack(model, images, budget=600)
    assert model.shape == (3, 8, 8)
    assert torch.equal(result.success, ea.attack(network, images, budget=600).success)
    assert set(result.overhead) == (set() if dynamic else {"padding"})


@pytest.mark.parametrize(("name", "least"), [("cifar10", 0.8), ("mnist", 0.99)])
def test_the_demo_models_are_accurate(name, least):
    summary = ea.attack(f"demo:{name}", f"demo:{name}", budget=1).summary()
    assert summary["clean_accuracy"] >= least and summary["images"] == 300


def test_annotations_that_only_a_type_checker_can_resolve(project, tmp_path):
    text = "import torch\ndef build(device: Device = None) -> Module: return torch.nn.Flatten()"
    (tmp_path / "typed.py").write_text(text)
    assert ea.load_model("typed.py:build")(random_images()).shape == (6, 192)
