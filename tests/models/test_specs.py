"""Hub models are built here with random weights, so that nothing is downloaded."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

import evo_attack as ea
from evo_attack.models.session import open_session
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
        ("weights.pth", "how to build its network"),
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


@pytest.fixture
def photo():
    coarse = np.random.default_rng(0).integers(256, size=(9, 14, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((413, 290), Image.Resampling.BICUBIC)


def assert_gets_the_publishers_input(model, photo, expected):
    received = []
    model.network.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0].clone()))
    with open_session(model, "cpu") as session:
        session.scores(ea.load_images(photo, model)[0])
    assert (received[0][0] - expected).abs().mean() < 2e-3


def test_timm(monkeypatch, photo):
    timm = pytest.importorskip("timm")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name))
    model = ea.load_model("timm:resnet18.a1_in1k")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    assert_gets_the_publishers_input(model, photo, transform(photo))
    assert model.classes.indices(["n01443537", "Tench", "great_white_shark"], "") == [1, 0, 2]


def test_torchvision(monkeypatch, photo):
    from torchvision import models

    monkeypatch.setattr(models, "get_model", lambda name, weights: models.squeezenet1_1())
    model = ea.load_model("torchvision:squeezenet1_1")
    expected = models.SqueezeNet1_1_Weights.DEFAULT.transforms()(photo)
    assert_gets_the_publishers_input(model, photo, expected)
    assert model.class_names[1] == "goldfish"


@pytest.mark.parametrize("kind", ["ViTImageProcessor", "ConvNextImageProcessor"])
def test_hugging_face(tmp_path, photo, kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "cat", 1: "dog"}
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    size = {"height": 40, "width": 48} if kind.startswith("ViT") else {"shortest_edge": 48}
    processor = getattr(transformers, kind)(size=size, image_mean=[0.1, 0.4, 0.6])
    processor.save_pretrained(tmp_path)
    model = ea.load_model(f"hf:{tmp_path}")
    expected = processor(photo, return_tensors="pt")["pixel_values"][0]
    assert_gets_the_publishers_input(model, photo, expected)
    assert model.class_names == ("cat", "dog")

    transformers.ResNetModel(config).save_pretrained(tmp_path)
    with pytest.raises(ea.InputError, match="not a trained image classifier"):
        ea.load_model(f"hf:{tmp_path}")
