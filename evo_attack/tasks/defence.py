"""The defence of Nguyen, Yosinski and Clune: a class for fooling images, trained in rounds."""

import math
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from deap.base import Toolbox
from torch import Generator, Tensor

from evo_attack.data.classes import FOOLING_CLASS, Classes
from evo_attack.evolve.operators import integers
from evo_attack.evolve.toolbox import Customise
from evo_attack.executors.progress import OnProgress, Progress
from evo_attack.fooling.encodings import CPPN, Direct, Encoding, GradientAscent, Shapes
from evo_attack.models.borrowing import set_mode
from evo_attack.models.growing import add_class
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results.fooling import Fooled
from evo_attack.settings import EngineSettings, FoolingLimits
from evo_attack.storage.checkpoints import State
from evo_attack.tasks.fool import run_fooling
from evo_attack.tasks.fool_job import FoolingTask
from evo_attack.tasks.train import TrainingRun

EVOLVED = (Shapes(), Direct(), CPPN())
FOOLING_SHARE = 0.1
"""The fooling images in a batch, for each real one."""
MOST_KEPT, MOST_KEPT_BYTES = 1000, 2**25
"""Of the candidates that one encoding's searches meet in a round."""


class DefenceRun(TrainingRun):
    """Each round trains on all the fooling images so far, and then evolves new ones.

    Gradient ascent is measured but never trained on, so it shows what the defence is worth
    against a kind of image that it has not met.
    """

    def _prepare(self) -> None:
        super()._prepare()
        names = self.model.class_names or tuple(map(str, range(self.classes)))
        if names[-1] != FOOLING_CLASS:
            self._add_class()
            names = (*names, FOOLING_CLASS)
        self.model = replace(self.model, classes=Classes(names))
        self.session.expect(self.model.classes)
        self.real_classes = torch.arange(len(names) - 1)
        self.fooling_images = torch.empty(0, *self.source.shape, dtype=torch.uint8)

    def _add_class(self) -> None:
        # A session holds the outputs to the number of names, which is about to change.
        self.session.expect(Classes())
        images = self.source.take(self.training[:2].tolist())[0].to(self.device)
        with private_global_generators(self.seed):
            add_class(self.network, lambda: self.session.scores(images))

    def _before_epoch(self, epoch: int, progress: OnProgress | None) -> bool:
        finished, within = divmod(epoch, self.method.epochs)
        if within or any(line["round"] == finished for line in self.rounds):
            return False
        set_mode(self.network, False)
        clean = (self.history[-1] if finished else self.before)["clean_accuracy"]
        line = {"round": finished, "clean_accuracy": clean}
        line["trained_on"] = len(self.fooling_images)
        for number, encoding in enumerate((*EVOLVED, GradientAscent())):
            seed, met = derived_seed(self.seed, 6, finished, number), _Sample(self.source.shape)
            is_trained_on = encoding in EVOLVED and finished < self.method.rounds
            watch = met.watch if is_trained_on else None
            runs = self._fool(encoding, finished, seed, watch, progress)
            self.rounds.append(line | _hardness(runs))
            if is_trained_on:
                found = [fooled.images.unique(dim=0) for fooled in runs]
                self.fooling_images = torch.cat([self.fooling_images, *found, *met.images])
        return True

    def _fool(
        self,
        encoding: Encoding,
        finished: int,
        seed: int,
        customise: Customise | None,
        progress: OnProgress | None,
    ) -> list[Fooled]:
        def report(now: Progress) -> None:
            if progress:
                status = f"{encoding.name} images after round {finished}, {now.status}"
                progress(Progress(finished / self.method.rounds, status))

        method = self.method
        limits = FoolingLimits(method.fooling_budget, confidence=method.fooling_confidence)
        engine = EngineSettings(device=str(self.device))
        task = FoolingTask(
            self.source.shape, encoding, self.real_classes, limits, engine, customise
        )
        # The first round meets the model as it was given.
        model = replace(self.model if finished else self.given, format=self.model.format)
        return run_fooling(
            model, task, dict.fromkeys(range(seed, seed + method.fooling_runs)), report
        )

    def _training_batch(self, indices: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        images, labels = super()._training_batch(indices, generator)
        count = math.ceil(FOOLING_SHARE * len(images))
        fooling = self.fooling_images[integers(generator, len(self.fooling_images), count).cpu()]
        images = torch.cat([images, fooling.to(self.device) / 255])
        return images, torch.cat([labels, labels.new_full((count,), len(self.real_classes))])

    def _is_best_so_far(self) -> bool:
        """Only the last epoch has met every round's images."""
        return True

    def _state(self) -> State:
        tensors, values = super()._state()
        return tensors | {"fooling_images": self.fooling_images}, values | {"rounds": self.rounds}

    def _restore(self, tensors: dict[str, Tensor], values: dict) -> None:
        super()._restore(tensors, values)
        self.fooling_images, self.rounds = tensors["fooling_images"], values["rounds"]


class _Sample:
    """Candidates from all stages of some searches. They outnumber the elites, and are as useful."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.images: list[Tensor] = []
        self._room = max(2, min(MOST_KEPT, MOST_KEPT_BYTES // math.prod(shape)))
        self._offered, self._every = 0, 1

    def watch(self, toolbox: Toolbox) -> None:
        render = toolbox.render

        def render_and_keep(genomes: Any) -> Tensor:
            images = render(genomes)
            self.images += (
                images[-self._offered % self._every :: self._every].cpu().clone().split(1)
            )
            self._offered += len(images)
            while len(self.images) > self._room:
                self.images, self._every = self.images[::2], 2 * self._every
            return images

        toolbox.register("render", render_and_keep)


def _hardness(runs: list[Fooled]) -> dict[str, Any]:
    confidence = torch.cat([fooled.confidence for fooled in runs])
    return {
        "encoding": runs[0].encoding.name,
        "searches": len(confidence),
        "fooled": sum(int(fooled.success.sum()) for fooled in runs),
        "median_confidence": float(confidence.quantile(0.5)),
        "queries": round(median(fooled.queries for fooled in runs)),
    }
