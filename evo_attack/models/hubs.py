"""Published models, each with the preprocessing and class names that its publisher gives."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors.torch import load_file

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import ImageFormat
from evo_attack.errors import InputError, NoHead, import_extra, require_choice
from evo_attack.models.demo_networks import DEMOS
from evo_attack.models.model import Model
from evo_attack.randomness import private_global_generators


def load_demo(name: str) -> Model:
    require_choice("The demo model", name, DEMOS)
    build, shape, class_names = DEMOS[name]
    network = build()
    network.load_state_dict(load_file(Path(__file__).parents[1] / "assets" / f"{name}.safetensors"))
    return Model(network.eval(), name, ImageFormat(shape), Classes(class_names), outputs="logits")


def load_timm(name: str) -> Model:
    timm = import_extra("timm", "timm")
    network = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(network)
    channels, height, width = config["input_size"]
    scaled = (math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"]))
    resize = scaled if config["crop_mode"] == "squash" else scaled[0] if height == width else None
    if names := network.pretrained_cfg.get("label_names"):
        classes = Classes(names)
    elif subset := timm.data.infer_imagenet_subset(network):
        info = timm.data.ImageNetInfo(subset)
        synsets = info.label_names()
        classes = Classes(map(info.label_name_to_description, synsets), aliases=synsets)
    else:
        classes = Classes()
    image_format = ImageFormat((channels, height, width), resize, config["interpolation"])
    mean, std = tuple(config["mean"]), tuple(config["std"])
    return Model(network, name, image_format, classes, mean=mean, std=std, outputs="logits")


def load_torchvision(name: str) -> Model:
    """`resnet50` for the default weights, or `resnet50.IMAGENET1K_V1`."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    available = models.get_model_weights(architecture)
    version = version.upper() or "DEFAULT"
    require_choice("The weights", version, available.__members__)
    weights = available[version]
    steps = weights.transforms()
    if type(steps).__name__ != "ImageClassification":
        raise InputError(f"torchvision's {architecture} is not an image classifier.")
    side = steps.crop_size[0]
    return Model(
        models.get_model(architecture, weights=weights).eval(),
        name,
        ImageFormat((3, side, side), steps.resize_size[0], steps.interpolation.value),
        Classes(weights.meta["categories"]),
        mean=tuple(steps.mean),
        std=tuple(steps.std),
        outputs="logits",
    )


def load_hugging_face(name: str) -> Model:
    transformers = import_extra("transformers", "hf")
    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False
    )
    if any(not key.endswith("num_batches_tracked") for key in loading["missing_keys"]):
        raise NoHead(f"{name} is not a trained image classifier: part of it has no weights.")
    names = network.config.id2label
    classes = Classes(names[index] for index in range(len(names)) if len(names) > 1)
    return replace(_with_its_processor(network, name), classes=classes)


def load_hugging_face_backbone(spec: str) -> Model:
    """Its outputs are features."""
    name, transformers = spec.removeprefix("hf:"), import_extra("transformers", "hf")
    with private_global_generators(seed=0):
        network = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
    return replace(_with_its_processor(network, name), name=spec, output_key="last_hidden_state")


def _with_its_processor(network: Any, name: str) -> Model:
    transformers = import_extra("transformers", "hf")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    image_format = _processor_format(processor, getattr(network.config, "num_channels", 3))
    mean, std = _processor_normalisation(processor, image_format)
    return Model(network.eval(), name, image_format, mean=mean, std=std, outputs="logits")


def _processor_format(processor: Any, channels: int) -> ImageFormat:
    shape = _processed(processor, channels, level=0).shape
    side = processor.size.get("shortest_edge")
    crop_fraction = getattr(processor, "crop_pct", None)
    resize: int | tuple[int, int]
    if side and crop_fraction:  # ConvNeXt's rule, which ResNets share
        resize = int(side / crop_fraction) if side < 384 else (side, side)
    else:
        resize = side or (processor.size["height"], processor.size["width"])
    interpolation = Image.Resampling(processor.resample).name.lower()
    return ImageFormat((shape[0], shape[1], shape[2]), resize, interpolation)


def _processor_normalisation(
    processor: Any, image_format: ImageFormat
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Measured on black and white, since processors rescale and shift in many ways."""
    assert image_format.shape is not None
    if getattr(processor, "do_flip_channel_order", False):
        raise InputError(
            "This model takes BGR images. Wrap it in a file.py:factory that flips them."
        )
    black, white = (
        _processed(processor, image_format.shape[0], level)[:, 0, 0].double() for level in (0, 255)
    )
    std = 1 / (white - black)
    return tuple((-black * std).tolist()), tuple(std.tolist())


def _processed(processor: Any, channels: int, level: int) -> Any:
    plain = Image.new("L", (64, 64), level).convert("RGB" if channels == 3 else "L")
    return processor(plain, return_tensors="pt")["pixel_values"][0]
