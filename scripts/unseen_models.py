"""Four networks that no search was tuned on, as `scripts/unseen_models.py:NAME` specs.

Train them once: python scripts/unseen_models.py torchvision:mnist-train torchvision:cifar10-train
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from cyclopts import run
from safetensors.torch import load_file, save_file
from torch import nn

import evo_attack as ea

WEIGHTS = Path(__file__).parents[1] / "runs" / "unseen-models"
DIGITS, OBJECTS = (1, 28, 28), (3, 32, 32)


def tiny(channels: int, side: int) -> nn.Module:
    """About 0.1 million multiplications an image, so that a run is nearly all overhead."""
    convolution = nn.Conv2d(channels, 12, 4, stride=2, padding=1)
    return nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(3 * side * side, 10))


def large(channels: int, side: int) -> nn.Module:
    """A VGG with up to twice the multiplications of a ResNet-20."""
    layers: list[nn.Module] = []
    for width in (48, 96, 192):
        for inputs in (channels, width):
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
        channels = width
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * (side // 8) ** 2, 10))


def trained(build: Callable[[int, int], nn.Module], shape: tuple[int, int, int]) -> ea.Model:
    network = build(*shape[:2])
    network.load_state_dict(load_file(WEIGHTS / f"{build.__name__}{shape[1]}.safetensors"))
    return ea.load_model(network.eval(), shape=shape)


tiny28, large28 = partial(trained, tiny, DIGITS), partial(trained, large, DIGITS)
tiny32, large32 = partial(trained, tiny, OBJECTS), partial(trained, large, OBJECTS)


def main(mnist: str, cifar10: str, /) -> None:
    WEIGHTS.mkdir(parents=True, exist_ok=True)
    for images, shape, limit in ((mnist, DIGITS, 5000), (cifar10, OBJECTS, 20_000)):
        for build in (tiny, large):
            torch.manual_seed(0)
            method = ea.Training(
                "plain", epochs=2, learning_rate=0.002, judging_steps=1, final_images=0
            )
            result = ea.train(build(*shape[:2]), images, None, method, first=limit)
            name = f"{build.__name__}{shape[1]}"
            save_file(result.model.network.state_dict(), WEIGHTS / f"{name}.safetensors")
            print(f"{name}: {result.summary()['clean_accuracy']:.1%}")


if __name__ == "__main__":
    run(main)
