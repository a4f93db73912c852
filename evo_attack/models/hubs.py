"""Published models, each with the preprocessing and class names that its publisher gives."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import ImageFormat
from evo_attack.data.transforms import Scaling, transform_text
from evo_attack.errors import InputError, NoHead, import_extra, require_choice
from evo_attack.models.demo_networks import DEMOS
from evo_attack.models.model import Model
from evo_attack.models.weights import ANY_CLASS_COUNT, names_of_weights, with_weights
from evo_attack.randomness import private_global_generators
from evo_attack.settings import Outputs

Weights = str | Path | None
"""The user's own, in place of the publisher's, which are then not downloaded if that can be."""


def _tuned(model: Model, weights: Weights) -> Model:
    return model if weights is None else with_weights(model, weights)


def load_demo(name: str, weights: Weights = None) -> Model:
    require_choice("The demo model", name, DEMOS)
    build, shape, class_names = DEMOS[name]
    network = build().eval()
    network.load_state_dict(load_file(Path(__file__).parents[1] / "assets" / f"{name}.safetensors"))
    model = Model(network, name, ImageFormat(shape), Classes(class_names), outputs="logits")
    return _tuned(model, weights)


def load_timm(name: str, weights: Weights = None) -> Model:
    timm = import_extra("timm", "timm")
    network = timm.create_model(name, pretrained=weights is None).eval()
    if weights is not None and network.num_classes == 0:
        network.reset_classifier(ANY_CLASS_COUNT)
    model = _with_timms_transform(network, name, timm.data.resolve_model_data_config(network))
    classes = _timms_classes(timm, network) if network.num_classes else Classes()
    return _tuned(replace(model, classes=classes, has_head=network.num_classes > 0), weights)


def _with_timms_transform(network: Any, name: str, config: dict[str, Any]) -> Model:
    image_format = ImageFormat(
        tuple(config["input_size"]),
        interpolation=config["interpolation"],
        transform=transform_text("timm", config),
    )
    mean, std = tuple(config["mean"]), tuple(config["std"])
    return Model(network, name, image_format, mean=mean, std=std, outputs="logits")


def _timms_classes(timm: Any, network: Any) -> Classes:
    config = network.pretrained_cfg
    if names := config.get("label_names"):
        if isinstance(names, Mapping):  # which may have gaps
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number.get(number, str(number)) for number in range(network.num_classes)]
        descriptions = config.get("label_descriptions") or {}
        return Classes([descriptions.get(name, name) for name in names], aliases=names)
    if subset := timm.data.infer_imagenet_subset(network):
        info = timm.data.ImageNetInfo(subset)
        synsets = info.label_names()
        return Classes(map(info.label_name_to_description, synsets), aliases=synsets)
    return Classes()


def load_torchvision(name: str, weights: Weights = None) -> Model:
    """`resnet50` for the default weights, or `resnet50.IMAGENET1K_V1`."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    available = models.get_model_weights(architecture)
    version = version.upper() or "DEFAULT"
    require_choice("The weights", version, available.__members__)
    published = available[version]
    steps = published.transforms()
    if type(steps).__name__ != "ImageClassification":
        raise InputError(f"torchvision's {architecture} is not an image classifier.")
    options: dict[str, Any] = {"weights": published if weights is None else None}
    if weights is not None and architecture in ("googlenet", "inception_v3"):
        # Their published weights turn on a rescaling, and a fine-tuned network keeps it.
        has_side_heads = any("aux" in key.lower() for key in names_of_weights(weights))
        options |= {"transform_input": True, "init_weights": False, "aux_logits": has_side_heads}
    side, interpolation = steps.crop_size[0], steps.interpolation.value
    sizes = {"resize_size": steps.resize_size, "crop_size": side, "interpolation": interpolation}
    model = Model(
        models.get_model(architecture, **options).eval(),
        name,
        ImageFormat(
            (3, side, side), None, interpolation, None, transform_text("torchvision", sizes)
        ),
        Classes(published.meta["categories"]),
        mean=tuple(steps.mean),
        std=tuple(steps.std),
        outputs="logits",
    )
    return _tuned(model, weights)


def load_hugging_face(name: str, weights: Weights = None) -> Model:
    transformers = import_extra("transformers", "hf")
    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False
    )
    missing = any(not key.endswith("num_batches_tracked") for key in loading["missing_keys"])
    if missing and weights is None:
        raise NoHead(f"{name} is not a trained image classifier: part of it has no weights.")
    return _tuned(of_transformers(network.eval(), _processor(name), name), weights)


def load_hugging_face_backbone(spec: str) -> Model:
    """Its outputs are features."""
    name, transformers = spec.removeprefix("hf:"), import_extra("transformers", "hf")
    with private_global_generators(seed=0):
        network = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
    model = _with_processor(network.eval(), _processor(name), spec)
    return replace(model, output_key="last_hidden_state")


def of_transformers(network: Any, processor: Any, name: str) -> Model:
    names = network.config.id2label
    classes = Classes(names[index] for index in range(len(names)) if len(names) > 1)
    model = _with_processor(network, processor, name)
    return replace(model, classes=classes, outputs=outputs_of(network))


def outputs_of(network: Any) -> Outputs:
    """Of a transformers model, as its pipeline reads them."""
    problem = getattr(getattr(network, "config", None), "problem_type", None)
    return "multi-label" if problem == "multi_label_classification" else "logits"


def _processor(name: str) -> Any:
    transformers = import_extra("transformers", "hf")
    return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def _with_processor(network: Any, processor: Any, name: str) -> Model:
    if hasattr(processor, "data_config"):  # a timm model in transformers' wrapper
        return _with_timms_transform(network, name, processor.data_config)
    channels = getattr(network.config, "num_channels", 3)
    scaling = Scaling.of(processor, channels)
    config = json.loads(processor.to_json_string())
    settings = {"class": type(processor).__name__, "config": config, "channels": channels}
    std = 1 / (scaling.white - scaling.black).flatten()
    return Model(
        network,
        name,
        ImageFormat((channels, *scaling.size), transform=transform_text("transformers", settings)),
        mean=tuple((-scaling.black.flatten() * std).tolist()),
        std=tuple(std.tolist()),
        outputs="logits",
        channel_order="bgr" if scaling.is_bgr else "rgb",
    )
