"""The two small networks whose weights ship with the package. Both take pixels in [0, 1]."""

from torch import nn


def _block(inputs: int, outputs: int, pool: bool) -> list[nn.Module]:
    # Pooling before the normalisation leaves it a quarter of the values to work on.
    pooling = [nn.MaxPool2d(2)] if pool else []
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU()]


def cifar10_network() -> nn.Module:
    """Four convolutions, for 3x32x32 images."""
    return nn.Sequential(
        *_block(3, 32, pool=True),
        *_block(32, 48, pool=True),
        *_block(48, 96, pool=False),
        *_block(96, 96, pool=True),
        nn.Flatten(),
        nn.Linear(96 * 4 * 4, 10),
    )


def mnist_network() -> nn.Module:
    """A LeNet, for 1x28x28 images."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


_CIFAR10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip

DEMOS = {
    "cifar10": (cifar10_network, (3, 32, 32), _CIFAR10_CLASSES),
    "mnist": (mnist_network, (1, 28, 28), tuple("0123456789")),
}
"""For each name: the network's builder, its input shape and its class names."""
