"""Small models whose answers are known."""

import torch
from torch import nn

SHAPE = (3, 8, 8)


def random_images(count=6, shape=SHAPE, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, *shape), generator=generator, dtype=torch.uint8)


def levels(x):
    """8-bit levels as exact doubles, with the gradient of `x * 255`."""
    scaled = x.double() * 255
    return scaled.round().detach() + (scaled - scaled.detach())


class Linear(nn.Module):
    """Whole-number arithmetic, so that its answers never depend on the batch. Keeps count."""

    def __init__(self, shape=SHAPE, classes=4, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        weight = torch.randint(-8, 9, (classes, *shape), generator=generator)
        self.weight = nn.Parameter(weight.flatten(1).float())
        self.calls = []

    @property
    def received(self):
        return sum(self.calls)

    def forward(self, x):
        self.calls.append(len(x))
        return ((levels(x).flatten(1) - 128) @ self.weight.double().T / 4096).float()

    def predict(self, images):
        with torch.no_grad():
            predicted = self(images / 255).argmax(1)
        self.calls.pop()
        return predicted


def best_pixel_margins(model, images, pixels):
    """(N, classes): how far each class can be put ahead of the prediction with so many pixels."""
    weight = model.weight.detach().double().view(-1, images.shape[1], images[0, 0].numel())
    values = images.double().flatten(2)
    lead = weight[None] - weight[model.predict(images)][:, None]
    now = (lead * (values[:, None] - 128)).sum((2, 3))
    gains = torch.maximum(lead * (255 - values[:, None]), lead * -values[:, None]).sum(2)
    return now + gains.topk(pixels).values.sum(2)


def convolutional(channels=3, classes=4, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Conv2d(channels, 6, 3, padding=1),
            nn.BatchNorm2d(6),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Flatten(),
            nn.Linear(6 * 8 * 8, classes),
        )


def same_results(first, second):
    columns = ("success", "queries", "adversarial", "predicted", "confidence")
    pairs = ((getattr(first, name), getattr(second, name)) for name in columns)
    return all(torch.equal(one.nan_to_num(-1), other.nan_to_num(-1)) for one, other in pairs)
