"""Other libraries' query-only attacks, stopped and credited at their first fooling query.

pip install adversarial-robustness-toolbox && pip install --no-deps torchattacks
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from benchmarking import Plain, now
from torch import Tensor, nn

import evo_attack as ea
from evo_attack.methods import Method


class _Finished(Exception):
    pass


class Witness(nn.Module):
    """Counts one image's queries, and ends its attack at the first success or at the budget."""

    def __init__(self, model: Plain, budget: int) -> None:
        super().__init__()
        self.model, self.budget, self.received = model, budget, 0

    def watch(self, label: int) -> None:
        self.label, self.spent, self.fooled_at = label, 0, float("inf")

    def forward(self, images: Tensor) -> Tensor:
        images = images[: self.budget - self.spent]
        scores = self.model(images)
        wrong = (scores.argmax(1) != self.label).nonzero()
        if len(wrong):
            self.fooled_at = self.spent + int(wrong[0]) + 1
        self.spent += len(images)
        self.received += len(images)
        if len(wrong) or self.spent >= self.budget:
            raise _Finished
        return scores


def _torchattacks_pixel(
    witness: Witness, method: ea.Pixel, image: Tensor, classes: int, population: int
) -> None:
    import torchattacks

    attack = torchattacks.OnePixel(witness, method.pixels, witness.budget, population)
    attack(image, torch.tensor([witness.label]))


def _art_pixel(witness: Witness, method: ea.Pixel, image: Tensor, classes: int) -> None:
    from art.attacks.evasion import PixelAttack
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        witness, nn.CrossEntropyLoss(), tuple(image.shape[1:]), classes, clip_values=(0.0, 1.0)
    )
    attack = PixelAttack(classifier, th=method.pixels, es=1, max_iter=witness.budget)
    attack.generate(image.cpu().numpy(), torch.eye(classes)[[witness.label]].numpy())


def _torchattacks_square(witness: Witness, method: Method, image: Tensor, classes: int) -> None:
    square(witness, method, witness.budget)(image, torch.tensor([witness.label]))


def square(model: nn.Module, method: Method, budget: int) -> Callable[[Tensor, Tensor], Tensor]:
    import torchattacks

    norm, eps, share = (
        ("L2", method.bound, 0.1) if method.name == "l2" else ("Linf", method.bound / 255, 0.05)
    )
    return torchattacks.Square(model, norm, eps, n_queries=budget, p_init=share)


PEERS: dict[str, dict[str, Callable[..., None]]] = {
    "pixel": {
        "torchattacks, population 400": partial(_torchattacks_pixel, population=400),
        "torchattacks, population 50": partial(_torchattacks_pixel, population=50),
        "ART": _art_pixel,
    },
    "linf": {"torchattacks Square": _torchattacks_square},
    "l2": {"torchattacks Square": _torchattacks_square},
}


@torch.no_grad()
def run_peer(
    name: str, model: Plain, method: Method, images: Tensor, labels: Tensor, budget: int
) -> tuple[Tensor, int]:
    """The query that fooled each image (infinity if none did), and the queries in all."""
    witness, fooled_at = Witness(model, budget).eval(), []
    images = images.to(model.device) / 255
    classes = model(images[:1]).shape[1]
    for image, label in zip(images.split(1), labels.tolist(), strict=True):
        witness.watch(label)
        with suppress(_Finished):
            PEERS[method.name][name](witness, method, image, classes)
        fooled_at.append(witness.fooled_at)
    return torch.tensor(fooled_at), witness.received


@torch.no_grad()
def batched_square_rate(
    model: Plain, method: Method, images: Tensor, labels: Tensor, budget: int
) -> float:
    """Square batches across images, which a `Witness` prevents; this is its real speed."""
    received, began = 0, now()

    def count(_: nn.Module, inputs: tuple[Tensor], __: Tensor) -> None:
        nonlocal received
        received += len(inputs[0])
        if now() - began > 10:
            raise _Finished

    with model.register_forward_hook(count), suppress(_Finished):
        square(model, method, budget)(images / 255, labels)
    return received / (now() - began)
