"""Small models whose answers are known."""

import torch
from torch import Tensor, nn

from evo_attack.data.image_format import Shape
from evo_attack.randomness import private_global_generators
from evo_attack.results.attack import Result

SHAPE = (3, 8, 8)


def random_images(count: int = 6, shape: Shape = SHAPE, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, *shape), generator=generator, dtype=torch.uint8)


def levels(x: Tensor) -> Tensor:
    """8-bit levels as exact doubles, with the gradient of `x * 255`."""
    scaled = x.double() * 255
    return scaled.round().detach() + (scaled - scaled.detach())


class Linear(nn.Module):
    """Whole-number arithmetic, so that its answers never depend on the batch. Keeps count."""

    def __init__(self, shape: Shape = SHAPE, classes: int = 4, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        weight = torch.randint(-8, 9, (classes, *shape), generator=generator)
        self.weight = nn.Parameter(weight.flatten(1).float())
        self.calls: list[int] = []

    @property
    def received(self) -> int:
        return sum(self.calls)

    def forward(self, x: Tensor) -> Tensor:
        self.calls.append(len(x))
        return ((levels(x).flatten(1) - 128) @ self.weight.double().T / 4096).float()

    def predict(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            predicted = self(images / 255).argmax(1)
        self.calls.pop()
        return predicted


def convolutional(channels: int = 3, classes: int = 4, seed: int = 0) -> nn.Sequential:
    with private_global_generators(seed):
        return nn.Sequential(
            nn.Conv2d(channels, 6, 3, padding=1),
            nn.BatchNorm2d(6),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Flatten(),
            nn.Linear(6 * 8 * 8, classes),
        )


def same_results(first: Result, second: Result) -> bool:
    columns = ("success", "queries", "adversarial", "predicted", "confidence")
    pairs = ((getattr(first, name), getattr(second, name)) for name in columns)
    return all(torch.equal(one.nan_to_num(-1), other.nan_to_num(-1)) for one, other in pairs)
