"""Whether hub models get from us the very input that their own library would give them.

python scripts/check_hub_pixels.py PHOTOS timm:resnet18.a1_in1k hf:microsoft/resnet-50
"""

from collections.abc import Callable
from pathlib import Path

import timm
import transformers
from benchmarking import print_table
from cyclopts import run
from PIL import Image
from torch import Tensor

import evo_attack as ea
from evo_attack.data.files import list_images

SIZES = ((500, 375), (333, 500), (1024, 683), (225, 225), (97, 61), (2000, 400))


def own_transform(spec: str, model: ea.Model) -> Callable[[Image.Image], Tensor]:
    hub, _, name = spec.partition(":")
    if hub == "timm":
        return timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0]


def largest_difference(spec: str, photos: list[Image.Image]) -> float:
    """In 8-bit levels."""
    model, received = ea.load_model(spec), list[Tensor]()
    model.network.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0].clone()))
    model(ea.load_images(photos, model)[0])
    pairs = zip(received[0], map(own_transform(spec, model), photos), strict=True)
    return 255 * max(model.std) * max(float((ours - own).abs().max()) for ours, own in pairs)


def main(folder: Path, /, *models: str) -> None:
    names = zip(list_images(folder), SIZES, strict=False)
    photos = [Image.open(folder / name).convert("RGB").resize(size) for name, size in names]
    rows = [(spec, f"{largest_difference(spec, photos):.4f}") for spec in models]
    print_table(["Model", "Largest difference, in levels"], rows)


if __name__ == "__main__":
    run(main)
