"""What the benchmarks share: a model as the peers take it, and its speed on its own."""

import copy
import json
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import evo_attack as ea
from evo_attack.data.image_format import Shape
from evo_attack.models.devices import choose_device
from evo_attack.models.layouts import arranged


class Plain(nn.Module):
    """A copy of a model that maps [0, 1] images straight to scores, on the default device."""

    def __init__(self, model: ea.Model) -> None:
        super().__init__()
        self.network = copy.deepcopy(model.network) if model.differentiable else model.network
        self.device = choose_device(None if model.differentiable else "cpu", self.network)
        self.layout, (black, white) = model.layout, model.input_range
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (model.mean, model.std))
        self.scale = nn.Parameter((white - black) / std, requires_grad=False)
        self.shift = nn.Parameter((black - mean) / std, requires_grad=False)
        self.normalise = bool((self.scale != 1).any() or self.shift.any())
        self.to(self.device).eval()
        self._batch_sizes: dict[Shape, int] = {}

    def batch_size(self, shape: Shape) -> int:
        """The one that we choose. A peer gets it too, so that no lead comes from that."""
        if shape not in self._batch_sizes:
            clean = ea.attack(self, torch.zeros(1, *shape), budget=1, device=str(self.device))
            self._batch_sizes[shape] = clean.settings["batch_size"]
        return self._batch_sizes[shape]

    def forward(self, images: Tensor) -> Tensor:
        inputs = images * self.scale + self.shift if self.normalise else images
        scores = self.network(arranged(inputs, self.layout))
        return torch.as_tensor(getattr(scores, "logits", scores))


def art_classifier(model: nn.Module, images: Tensor, classes: int | None = None) -> Any:
    from art.estimators.classification import PyTorchClassifier

    classes = classes or model(images[:1]).shape[1]
    shape = tuple(images.shape[1:])
    return PyTorchClassifier(model, nn.CrossEntropyLoss(), shape, classes, clip_values=(0.0, 1.0))


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class BareRate:
    """The channels-last model's images per second at its best batch size.

    Passed as `progress=`, it takes samples throughout a run, so that both rates meet the same
    noise. `seconds` is the time that those samples took out of the run.
    """

    def __init__(self, model: ea.Model, shape: Shape) -> None:
        self.model = Plain(model).to(memory_format=torch.channels_last)
        usual = self.model.batch_size(shape)
        batches = [
            torch.rand(size, *shape, device=self.model.device).to(memory_format=torch.channels_last)
            for size in (usual // 2, usual, usual * 2)
        ]
        ea.attack(model, batches[0], budget=1)  # the same warm start for both
        rates = []
        for self.batch in batches:
            self.sample(0)
            self.images, self.seconds = 0, 0.0
            self.sample(0.4)
            rates.append(self.rate)
        self.batch = batches[rates.index(max(rates))]
        self.images, self.seconds = 0, 0.0
        self.sample(0.25)

    images, seconds = 0, 0.0

    @torch.no_grad()
    def sample(self, duration: float) -> None:
        began = now()
        while True:
            self.model(self.batch)
            self.images += len(self.batch)
            if now() - began >= duration:
                break
        self.last = now()
        self.seconds += self.last - began

    def __call__(self, _: object) -> None:
        if time.perf_counter() - self.last > 3:
            self.sample(0.25)

    @property
    def rate(self) -> float:
        return self.images / self.seconds


# A child's peak memory starts at its parent's, so a small process stands between the two.
_MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=False)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
"""


def timed_command(*arguments: object) -> tuple[float, float, dict]:
    """The seconds, peak gigabytes and summary of an `evo-attack` command."""
    with TemporaryDirectory() as out:
        words = [sys.executable, "-m", "evo_attack", *map(str, arguments), "--json", "--out", out]
        printed = subprocess.check_output([sys.executable, "-c", _MEASURE, *words])
    summary, seconds, peak = printed.rsplit(maxsplit=2)
    return float(seconds), float(peak), json.loads(summary)


def print_table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*map(str, headings), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, markup=False).print(table)
