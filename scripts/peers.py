"""Other libraries' query-only attacks, stopped and credited at their first fooling query.

pip install adversarial-robustness-toolbox && pip install --no-deps torchattacks
"""

import heapq
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from benchmarking import Plain, art_classifier, now
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

import evo_attack as ea
from evo_attack.methods.base import Method


class _Finished(Exception):
    pass


class CountingModel(nn.Module):
    """Counts one image's queries, and ends its attack at the first success or at the budget."""

    def __init__(self, model: Plain, label: int, budget: int) -> None:
        super().__init__()
        self.model, self.label, self.budget = model, label, budget
        self.spent, self.fooled_at = 0, math.inf

    def forward(self, images: Tensor) -> Tensor:
        images = images[: self.budget - self.spent]
        scores = _in_batches(self.model, images)
        wrong = (scores.argmax(1) != self.label).nonzero()
        if len(wrong):
            self.fooled_at = self.spent + int(wrong[0]) + 1
        self.spent += len(images)
        if len(wrong) or self.spent >= self.budget:
            raise _Finished
        getcurrent().parent.switch()
        return scores


def _in_batches(model: Plain, images: Tensor) -> Tensor:
    size = model.batch_size(images.shape[1:])
    return torch.cat([model(batch) for batch in images.split(size)])


def _torchattacks_pixel(
    counter: CountingModel, method: ea.Pixel, image: Tensor, classes: int, population: int
) -> None:
    import torchattacks

    attack = torchattacks.OnePixel(counter, method.pixels, counter.budget, population, population)
    attack(image, torch.tensor([counter.label]))


def _art_pixel(counter: CountingModel, method: ea.Pixel, image: Tensor, classes: int) -> None:
    from art.attacks.evasion import PixelAttack

    classifier = art_classifier(counter, image, classes)
    attack = PixelAttack(classifier, th=method.pixels, es=1, max_iter=counter.budget)
    attack.generate(image.cpu().numpy(), torch.eye(classes)[[counter.label]].numpy())


def _torchattacks_square(
    counter: CountingModel, method: Method, image: Tensor, classes: int
) -> None:
    square(counter, method, counter.budget)(image, torch.tensor([counter.label]))


def square(model: nn.Module, method: Method, budget: int) -> Callable[[Tensor, Tensor], Tensor]:
    import torchattacks

    norm, eps, share = (
        ("L2", method.threat.bound, 0.1)
        if method.name == "l2"
        else ("Linf", method.threat.bound / 255, 0.05)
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


class Outcome(NamedTuple):
    """`fooled_at` is the query that fooled each image, or infinity."""

    fooled_at: Tensor
    queries: int
    seconds: float


@torch.no_grad()
def run_peer(
    peer: Callable[..., None],
    model: Plain,
    method: Method,
    images: Tensor,
    labels: Tensor,
    budget: int,
    enough: float = math.inf,
    seconds: float = math.inf,
) -> Outcome:
    """Attack each image on its own, until `enough` are fooled or the `seconds` are up.

    The image with the fewest queries always goes next. So the time to `enough` is that of a user
    who had guessed the least budget that gets there.
    """
    images = images.to(model.device) / 255
    classes = model(images[:1]).shape[1]
    counters = [CountingModel(model, label, budget).eval() for label in labels.tolist()]

    def attack(place: int) -> None:
        with suppress(_Finished):
            peer(counters[place], method, images[place, None], classes)

    turns = [(0, place, greenlet(partial(attack, place))) for place in range(len(images))]
    fooled, began = 0, now()
    while turns and fooled < enough and now() - began < seconds:
        _, place, search = heapq.heappop(turns)
        search.switch()
        fooled += counters[place].fooled_at < math.inf
        if not search.dead:
            heapq.heappush(turns, (counters[place].spent, place, search))
    took = now() - began
    for *_, search in turns:
        search.throw()
    fooled_at = torch.tensor([float(counter.fooled_at) for counter in counters])
    return Outcome(fooled_at, sum(counter.spent for counter in counters), took)


@torch.no_grad()
def run_batched_square(
    model: Plain,
    method: Method,
    images: Tensor,
    labels: Tensor,
    budget: int,
    enough: float = math.inf,
    seconds: float = math.inf,
) -> Outcome:
    """Square batches across images, which `CountingModel` prevents. It drops those it fools."""
    sizes: list[int] = []

    class Counting(nn.Sequential):
        def forward(self, batch: Tensor) -> Tensor:
            sizes.append(len(batch))
            if len(images) - len(batch) >= enough or now() - began > seconds:
                raise _Finished
            return _in_batches(model, batch)

    began = now()
    with suppress(_Finished):
        changed = square(Counting(model), method, budget)(images / 255, labels)
        sizes.append(int((_in_batches(model, changed).argmax(1).cpu() == labels).sum()))
    calls = (torch.tensor(sizes)[:, None] > torch.arange(len(images))).sum(0).float()
    fooled_at = calls.where(torch.arange(len(images)) >= sizes[-1], torch.inf)
    return Outcome(fooled_at, sum(sizes[:-1]), now() - began)
