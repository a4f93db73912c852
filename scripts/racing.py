"""The fastest peer's time to fool as many images as we did."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from benchmarking import Plain, now
from gradient_peers import (
    Attack,
    art_patch,
    linf_peers,
    scipy_alone,
    torchattacks_apgd,
    torchattacks_training,
)
from peers import PEERS, Outcome, run_batched_square, run_peer
from torch import Tensor

import evo_attack as ea


class Race(NamedTuple):
    """`alone` images are attacked one call each. `reached` is the class that each got.

    `steps` is our budget, and `budget` a query-only peer's.
    """

    model: Plain
    method: object
    images: Tensor
    labels: Tensor
    alone: bool
    fooled: int
    reached: Tensor
    steps: int
    budget: int = 5000


class Finish(NamedTuple):
    """A peer that `fell_short` was stopped at the time limit, so it needs more than `seconds`."""

    fell_short: bool
    seconds: float
    fooled: int | None


def fastest_peer(race: Race, seconds: float) -> tuple[str, Finish] | None:
    """Each peer gets `seconds`, or as long as the best so far took.

    If all fall short, the one that fooled the most is returned.
    """
    finishes: dict[str, Finish] = {}
    for _, warm_up in _peers(_shortened(race)):
        warm_up(0.01)
    for name, run in _peers(race):
        finish = finishes[name] = run(seconds)
        seconds = seconds if finish.fell_short else min(seconds, finish.seconds)

    def rank(name: str) -> tuple[bool, float]:
        fell_short, took, fooled = finishes[name]
        return fell_short, -(fooled or 0) if fell_short else took

    return (name := min(finishes, key=rank), finishes[name]) if finishes else None


def _shortened(race: Race) -> Race:
    method, count = race.method, 10 if isinstance(race.method, ea.Training) else 2
    if isinstance(method, ea.PGD | ea.UniversalPatch):
        method = replace(method, steps=1)
    elif isinstance(method, ea.Training):
        method = replace(method, steps=1, judging_steps=1)
    images, labels = race.images[:count], race.labels[:count]
    return race._replace(method=method, images=images, labels=labels, steps=2, budget=2)


def _peers(race: Race) -> Iterator[tuple[str, Callable[[float], Finish]]]:
    model, method = race.model, race.method
    if isinstance(method, ea.FGSM | ea.PGD):
        for name, attack in linf_peers(model, method, _floats(race)[0]).items():
            yield name, partial(_same_steps, race, attack)
    elif isinstance(method, ea.APGD):
        attack = torchattacks_apgd(model, method, race.steps)
        yield "torchattacks", partial(_same_steps, race, attack)
    elif isinstance(method, ea.LBFGS):
        yield "textbook SciPy", partial(_textbook, race)
    elif isinstance(method, ea.UniversalPatch):
        yield "ART", partial(_patch, race)
    elif isinstance(method, ea.Training):
        yield "training loop", partial(_training, race)
    elif isinstance(method, ea.Linf | ea.L2) and not race.alone and race.fooled:
        yield "torchattacks Square", partial(_by_queries, race, run_batched_square)
    elif isinstance(method, ea.Pixel | ea.SparsePGD | ea.Linf | ea.L2) and race.fooled:
        for name, peer in PEERS[method.threat.name].items():
            yield name, partial(_by_queries, race, partial(run_peer, peer))


def _floats(race: Race) -> tuple[Tensor, Tensor]:
    return race.images.to(race.model.device) / 255, race.labels.to(race.model.device)


def _by_queries(race: Race, run: Callable[..., Outcome], seconds: float) -> Finish:
    task = race.model, race.method, race.images, race.labels, race.budget
    outcome = run(*task, race.fooled, seconds)
    fooled = int(outcome.fooled_at.isfinite().sum())
    return Finish(fooled < race.fooled, outcome.seconds, fooled)


@torch.no_grad()
def _wrong(model: Plain, images: Tensor, labels: Tensor) -> int:
    return int((model(images).argmax(1) != labels).sum())


def _same_steps(race: Race, attack: Attack, seconds: float) -> Finish:
    """With the clean and the final answers, without which there is no success rate."""
    size = 1 if race.alone else race.model.batch_size(race.images.shape[1:])
    fooled, began = 0, now()
    for number, (images, labels) in enumerate(
        zip(*(t.split(size) for t in _floats(race)), strict=True)
    ):
        if number and now() - began > seconds:
            return Finish(True, now() - began, fooled)
        fooled -= _wrong(race.model, images, labels)
        fooled += _wrong(race.model, attack(images, labels), labels)
    return Finish(False, now() - began, fooled)


def _textbook(race: Race, seconds: float) -> Finish:
    fooled, began = 0, now()
    for image, target in zip(race.images, race.reached.tolist(), strict=False):
        if fooled >= race.fooled or now() - began >= seconds:
            break
        fooled += scipy_alone(race.model, image, target, began + seconds) is not None
    return Finish(fooled < race.fooled or now() - began > seconds, now() - began, fooled)


def _patch(race: Race, _: float) -> Finish:
    (images, labels), began = _floats(race), now()
    patched = art_patch(race.model, race.method, images, labels)
    _wrong(race.model, images, labels)
    fooled = _wrong(race.model, patched, labels[1::2])
    return Finish(False, now() - began, fooled)


def _training(race: Race, _: float) -> Finish:
    model, began = copy.deepcopy(race.model), now()
    torchattacks_training(model, race.method, *_floats(race))
    return Finish(False, now() - began, None)
