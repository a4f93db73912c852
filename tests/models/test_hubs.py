"""Hub models are built here with random weights, so that nothing is downloaded."""

import numpy as np
import pytest
import torch
from PIL import Image

import evo_attack as ea
from evo_attack.testing.toys import random_images

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
SIZES = [(413, 290), (291, 500), (97, 97), (30, 21), (641, 479)]


def photo(size):
    coarse = np.random.default_rng(0).integers(256, size=(29, 34, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def assert_gets_the_publishers_input(model, transform):
    received = []
    model.network.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0].clone()))
    for size in SIZES:
        model(ea.load_images(photo(size), model)[0])
        assert torch.allclose(received.pop()[0], transform(photo(size)), atol=1e-5)


@pytest.fixture
def from_timm(monkeypatch):
    create = timm.create_model

    def load(name="test_resnet.r160_in1k", num_classes=None, **config):
        options = {"num_classes": num_classes, "pretrained_cfg_overlay": config}
        monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name, **options))
        return ea.load_model(f"timm:{name}")

    return load


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(3, 64, 64), (3, 48, 80)])
def test_timms_own_resize_and_crop(from_timm, mode, size):
    model = from_timm(crop_mode=mode, input_size=size, crop_pct=0.9)
    config = timm.data.resolve_model_data_config(model.network)
    assert_gets_the_publishers_input(model, timm.data.create_transform(**config))


def test_timms_class_names(from_timm):
    assert from_timm().classes.indices(["n01443537", "Tench", "great_white_shark"], "") == [1, 0, 2]
    by_number = from_timm(num_classes=3, label_names={"2": "c", "0": "a", "1": "b"})
    assert by_number.class_names == ("a", "b", "c")
    described = from_timm(
        num_classes=2, label_names=["n1", "n2"], label_descriptions={"n1": "cat", "n2": "dog"}
    )
    assert described.classes.indices(["dog", "n1"], "") == [1, 0]


def test_features_are_not_attacked_as_classes(from_timm):
    class Moves(ea.Criterion):
        def margin(self, outputs, goal):
            return (outputs - goal.clean).norm(dim=1) - 1e-4

    model, images = from_timm(num_classes=0, input_size=(3, 32, 32)), random_images(2, (3, 32, 32))
    for given in (model, model.network):
        with pytest.raises(ea.InputError, match="features"):
            ea.attack(given, images)
        assert ea.attack(given, images, None, ea.Linf(0.2), 10, criterion=Moves()).success.all()


def test_a_trained_model_keeps_the_publishers_transform(from_timm, tmp_path):
    model = from_timm(num_classes=2, crop_mode="border", input_size=(3, 32, 32))
    method = ea.Training("fast", epochs=1, final_images=0)
    ea.train(model, random_images(8, (3, 32, 32)), [0, 1] * 4, method, out=tmp_path)
    assert torch.equal(*(ea.load_images(photo(SIZES[0]), m)[0] for m in (model, tmp_path)))


def test_torchvision(monkeypatch):
    from torchvision import models

    monkeypatch.setattr(models, "get_model", lambda name, weights: models.squeezenet1_1())
    model = ea.load_model("torchvision:squeezenet1_1")
    assert_gets_the_publishers_input(model, models.SqueezeNet1_1_Weights.DEFAULT.transforms())
    assert model.class_names[1] == "goldfish"


def small_resnet(**options):
    names = {0: "cat", 1: "dog", 2: "eel"}
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], id2label=names, **options
    )
    return transformers.ResNetForImageClassification(config).eval()


SQUARE = {"height": 40, "width": 40}
PROCESSORS = {
    "ViT": {"size": {"height": 40, "width": 48}, "image_mean": [0.1, 0.4, 0.6]},
    "ConvNext": {"size": {"shortest_edge": 48}},
    "Levit": {"size": {"shortest_edge": 40}, "crop_size": SQUARE},
    "Perceiver": {"size": SQUARE, "crop_size": {"height": 48, "width": 48}},
    "Bit": {"size": {"shortest_edge": 45}, "crop_size": SQUARE},
    "MobileViT": {"size": {"shortest_edge": 45}, "crop_size": SQUARE},
    "EfficientNet": {"size": SQUARE},
    "PoolFormer": {"size": {"shortest_edge": 40}, "crop_size": SQUARE},
}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_transformers_own_processors(tmp_path, kind):
    small_resnet().save_pretrained(tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**PROCESSORS[kind])
    processor.save_pretrained(tmp_path)
    model = ea.load_model(f"hf:{tmp_path}")
    assert_gets_the_publishers_input(
        model, lambda p: processor(p, return_tensors="pt")["pixel_values"][0]
    )
    assert model.class_names == ("cat", "dog", "eel")


def test_a_backbone_is_no_classifier(tmp_path):
    small_resnet().resnet.save_pretrained(tmp_path)
    with pytest.raises(ea.InputError, match="not a trained image classifier"):
        ea.load_model(f"hf:{tmp_path}")


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_pipeline_and_its_folder_give_the_pipelines_answer(tmp_path, problem):
    processor = transformers.ViTImageProcessor(size=SQUARE)
    pipeline = transformers.pipeline(
        "image-classification",
        small_resnet(problem_type=problem),
        image_processor=processor,
        device="cpu",
    )
    pipeline.save_pretrained(tmp_path)
    top = pipeline(photo(SIZES[0]))[0]
    for model in (pipeline, f"hf:{tmp_path}"):
        result = ea.attack(model, photo(SIZES[0]), [top["label"]], budget=1, device="cpu")
        assert result.correct.all() and float(result.clean_confidence) == pytest.approx(
            top["score"], 1e-5
        )


def test_a_timm_model_through_transformers(tmp_path):
    network = timm.create_model("test_resnet.r160_in1k").eval()
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    model = ea.load_model(f"hf:{tmp_path}")
    config = timm.data.resolve_model_data_config(network)
    assert_gets_the_publishers_input(model, timm.data.create_transform(**config))
    assert model.classes.name(1) == "goldfish"
