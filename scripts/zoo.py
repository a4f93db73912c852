"""Small networks of many kinds, as `scripts/zoo.py:NAME` specs. Tune on half, report on the rest.

Train them once: python scripts/zoo.py torchvision:mnist-train torchvision:cifar10-train
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from cyclopts import run
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import evo_attack as ea
from evo_attack.models.demo_networks import cifar10_network, mnist_network

WEIGHTS = Path(__file__).parents[1] / "runs" / "zoo"
DIGITS, OBJECTS = (1, 28, 28), (3, 32, 32)


def strided(channels: int = 1, side: int = 28, width: int = 16) -> nn.Module:
    layers = [nn.Conv2d(channels, width, 4, 2, 1), nn.ReLU()]
    layers += [nn.Conv2d(width, 2 * width, 4, 2, 1), nn.ReLU(), nn.Flatten()]
    features = 2 * width * (side // 4) ** 2
    return nn.Sequential(*layers, nn.Linear(features, 100), nn.ReLU(), nn.Linear(100, 10))


def narrow() -> nn.Module:
    first = [nn.Conv2d(1, 12, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    second = [nn.Conv2d(12, 16, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*first, *second, nn.Linear(576, 64), nn.ReLU(), nn.Linear(64, 10))


def dense() -> nn.Module:
    hidden = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 10))


class Transformer(nn.Module):
    """Two layers on sixteen patches of a digit."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.places = nn.Parameter(0.1 * torch.randn(16, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(self.patches(images).flatten(2).mT + self.places).mean(1))


class Deployed(nn.Module):
    """A network behind a cut in bit depth, or with its logits scaled."""

    def __init__(self, network: nn.Module, levels: int | None, scale: float) -> None:
        super().__init__()
        self.network, self.levels, self.scale = network, levels, scale

    def forward(self, images: Tensor) -> Tensor:
        if self.levels:
            images = (images * (self.levels - 1)).round() / (self.levels - 1)
        return self.scale * self.network(images)


@dataclass(frozen=True)
class Member:
    """Calling it loads the trained model. `linf` and `l2` are the bounds to judge it at."""

    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, int, int]
    training: ea.Training
    linf: str
    l2: float
    levels: int | None = None
    scale: float = 1

    def __call__(self) -> ea.Model:
        network = self.build()
        network.load_state_dict(load_file(WEIGHTS / f"{self.name}.safetensors"))
        return ea.load_model(Deployed(network, self.levels, self.scale).eval(), shape=self.shape)


PLAIN = ea.Training("plain", epochs=2)
THREE_STEPS = ea.Training("minmax", 0.3, epochs=4, steps=3)
FAST = ea.Training("fast", "4/255", epochs=3, learning_rate=0.003)
TRADES = ea.Training("trades", 0.25, epochs=3, steps=5)
TUNING = (
    Member("pooled_plain", mnist_network, DIGITS, PLAIN, "25/255", 1.5),
    Member("strided_3_steps", strided, DIGITS, THREE_STEPS, "76/255", 2),
    Member("dense_mixed", dense, DIGITS, ea.Training("mixed", 0.1, epochs=3), "38/255", 1.5),
    Member("strided_fast", lambda: strided(3, 32, 32), OBJECTS, FAST, "4/255", 0.5),
    Member("strided_4_bits", lambda: strided(3, 32, 32), OBJECTS, PLAIN, "4/255", 0.5, levels=16),
    Member("narrow_trades", narrow, DIGITS, TRADES, "64/255", 2),
)
HELD_BACK = (
    Member("dense_plain", dense, DIGITS, PLAIN, "12/255", 1),
    Member("transformer_plain", Transformer, DIGITS, replace(PLAIN, epochs=3), "12/255", 0.7),
    Member("pooled_minmax", mnist_network, DIGITS, ea.Training("minmax", 0.2, 2), "51/255", 2),
    Member("pooled_objects", cifar10_network, OBJECTS, PLAIN, "2/255", 0.25),
    Member("pooled_fast_scaled", cifar10_network, OBJECTS, FAST, "4/255", 0.5, scale=0.1),
    Member("strided_trades", lambda: strided(width=24), DIGITS, TRADES, "64/255", 2),
)
MEMBERS = {member.name: member for member in TUNING + HELD_BACK}
globals().update(MEMBERS)


@dataclass(frozen=True)
class Subjects:
    """The networks of a benchmark, each with its images and labels.

    Attributes:
        mnist: IMAGES for the networks of digits.
        cifar10: IMAGES for the others.
        names: Of the zoo's networks; by default those that are held back.
        robust_mnist: One more MODEL of digits.
        first: How many images each gets.
    """

    mnist: str
    cifar10: str
    names: tuple[str, ...] = tuple(member.name for member in HELD_BACK)
    robust_mnist: str | None = None
    first: int = 100

    def __iter__(self) -> Iterator[tuple[str, ea.Model, Tensor, Tensor]]:
        models = {name: MEMBERS[name]() for name in self.names}
        if self.robust_mnist:
            models["robust_mnist"] = ea.load_model(self.robust_mnist, shape=DIGITS)
        for name, model in models.items():
            source = self.mnist if model.shape == DIGITS else self.cifar10
            yield name, model, *ea.load_images(source, model, first=self.first)


def main(mnist: str, cifar10: str, /, *, names: tuple[str, ...] = Subjects.names) -> None:
    """Train those that are missing; by default, of those that are held back."""
    WEIGHTS.mkdir(parents=True, exist_ok=True)
    for name in names:
        member = MEMBERS[name]
        if (path := WEIGHTS / f"{name}.safetensors").exists():
            continue
        torch.manual_seed(0)
        images = mnist if member.shape == DIGITS else cifar10
        method = replace(member.training, judging_steps=5, held_out=300, final_images=0)
        trained = ea.train(member.build(), images, None, method)
        save_file(trained.model.network.state_dict(), path)
        print(f"{name}: {trained.summary()['clean_accuracy']:.1%} in {trained.seconds:.0f} s")


if __name__ == "__main__":
    run(main)
