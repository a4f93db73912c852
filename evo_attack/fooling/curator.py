"""The supervisor of a fooling run: it keeps the limits and confirms the elites."""

import math
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from deap.base import Toolbox
from torch import Tensor

from evo_attack.classes import require_known
from evo_attack.errors import InputError
from evo_attack.evolve.archive import Archive
from evo_attack.evolve.repeats import REPEATS, REPEATS_TO_FOOL
from evo_attack.image_format import Shape, shape_text
from evo_attack.oracle import UNLIMITED, Oracle
from evo_attack.results import NONE
from evo_attack.settings import FoolingLimits

MOST_IMAGE_BYTES = 2**29
Draw = Callable[[Any], Tensor]
_FLAGS = ("generation", "running", "saw_invalid", "moved", "cut_off")


class Curator:
    """Fitness is the log-probability of the cell's class, in doubles so that it does not saturate.

    Attributes:
        predicted: (cells,) the model's top class for each confirmed elite, or else NONE.
    """

    def __init__(self, oracle: Oracle, classes: Tensor | None, limits: FoolingLimits) -> None:
        self.oracle, self.limits, self._chosen = oracle, limits, classes
        oracle.open(1, limits.budget or UNLIMITED)
        self._kind = oracle.reading.kind
        self.generation = 0
        self.running = True
        self.saw_invalid = self.moved = self.cut_off = False

    @property
    def unfinished(self) -> Tensor:
        # A little above the goal, so that it still holds once rounded to float32.
        goal = math.log(self.limits.confidence) + 1e-7 if self.limits.confidence else math.inf
        return (self.archive.fitness < goal).nonzero()[:, 0]

    @property
    def confidence(self) -> Tensor:
        """NaN for a model that gives only labels."""
        return self.archive.fitness.exp() + (0 if self.oracle.graded else torch.nan)

    @property
    def is_confirmed(self) -> Tensor:
        return self.archive.births == self._confirmed

    @property
    def _left(self) -> int:
        return min(self.oracle.budget - self.oracle.answered, self.oracle.left_in_run)

    def _repeats(self, elites: int) -> int:
        """How often each is asked again. A second label can be the same by luck."""
        if self.oracle.varies:
            return REPEATS
        return 1 if self.oracle.graded else math.ceil(REPEATS / elites)

    def affordable(self, wanted: int) -> int:
        """How many children fit, with enough left to confirm every elite that could result."""
        left = self._left
        if self.generation == 0:
            return min(wanted, left // 2)
        repeats, cells = self._repeats(len(self.classes)), len(self.classes)
        if left - wanted >= repeats * cells:
            return wanted
        elites = len(self.archive.births.unique())
        return min(
            wanted, max(0, left - repeats * cells, (left - repeats * elites) // (1 + repeats))
        )

    def evaluate(self, children: Any, render: Draw) -> Tensor:
        """(children, cells) fitness; minus infinity where the model gave NaN or infinity."""
        fitness, _ = self._ask(children, render)
        if not self.moved:
            earlier = self.archive.fitness if self.generation else fitness[0]
            self.moved = bool((fitness != earlier).any())
        return fitness

    def settle(self, toolbox: Toolbox) -> dict[str, float]:
        self.generation += 1
        if self._is_over():
            self._confirm(toolbox.render)
            self.running = not self._is_over()
        confidence = self.confidence.tolist()
        spread = {"median": median(confidence), "least": min(confidence), "most": max(confidence)}
        return {"queries": self.oracle.answered, **spread}

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All but the genomes that a run needs to go on from the end of this generation."""
        archive = self.archive
        tensors = {"fitness": archive.fitness, "births": archive.births}
        tensors |= {"predicted": self.predicted, "confirmed": self._confirmed}
        flags = {name: getattr(self, name) for name in _FLAGS}
        return tensors, flags | {"offered": archive.offered, "graded": self.oracle.graded}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self._open_archive()
        self.archive.fitness, self.archive.births = tensors["fitness"], tensors["births"]
        self.archive.offered, self.oracle.graded = values["offered"], values.get("graded", True)
        self.predicted, self._confirmed = tensors["predicted"], tensors["confirmed"]
        for name in _FLAGS:
            setattr(self, name, values[name])

    def _is_over(self) -> bool:
        out_of_time = self.generation == self.limits.generations or self.affordable(1) == 0
        return out_of_time or len(self.unfinished) == 0

    def _ask(self, genomes: Any, render: Draw, alone: int = 0) -> tuple[Tensor, Tensor]:
        """The first so many go `alone`: a model's answers may depend on the batch."""
        oracle, outputs = self.oracle, []
        for start in range(0, len(genomes), oracle.chunk_size):
            images = render(genomes[start : start + oracle.chunk_size])
            for part, singly in zip(
                images.tensor_split([max(alone - start, 0)]), (True, False), strict=True
            ):
                outputs += [oracle.outputs(part, alone=singly)] if len(part) else []
        if not hasattr(self, "archive"):
            self._open_archive()
        if self._kind != oracle.reading.kind:
            # The outputs were not the probabilities that they seemed: earlier fitness is void.
            self._kind = oracle.reading.kind
            self.archive.fitness.fill_(-torch.inf)
        answers = oracle.read(torch.cat(outputs).double())
        oracle.graded = oracle.graded or not answers.are_labels
        self.saw_invalid = self.saw_invalid or not answers.valid.all()
        fitness = answers.log_probabilities[:, self.classes]
        return fitness.where(answers.valid[:, None], -torch.inf), answers.predicted

    def _open_archive(self) -> None:
        """Only the first answer tells how many classes there are."""
        oracle = self.oracle
        require_known(self._chosen, oracle.classes, "The chosen classes")
        every = torch.arange(oracle.classes, device=oracle.device)
        self.classes = every if self._chosen is None else self._chosen.to(oracle.device)
        check_room(len(self.classes), oracle.shape)
        self.archive = Archive(len(self.classes), oracle.device)
        self.predicted = torch.full_like(self.classes, NONE)
        self._confirmed = torch.full_like(self.classes, -1)

    def _confirm(self, render: Draw) -> None:
        """Ask again about each new elite, once however many cells it holds, and believe that."""
        archive, oracle = self.archive, self.oracle
        cells = (~self.is_confirmed).nonzero()[:, 0]
        if len(cells) == 0:
            return
        genomes, elite = archive.distinct(cells)

        def fresh() -> Tensor:
            fitness, predicted = self._ask(genomes, render, len(genomes) if oracle.varies else 1)
            return torch.stack([fitness[elite, cells], predicted[elite]])

        repeats = [fresh()]
        while True:
            latest = repeats[-1][0]
            change = (latest - archive.fitness[cells]).nan_to_num(0, 0, 0).abs()
            oracle.varies |= bool((change > 50 * oracle.rounding * (1 - latest)).any())
            if len(repeats) >= self._repeats(len(genomes)) or self._left < len(genomes):
                break
            repeats.append(fresh())
        fitness, predicted = torch.stack(repeats, 1)
        forgiven = max(0, len(repeats) - REPEATS_TO_FOOL)
        believed = fitness.argsort(dim=0, stable=True)[forgiven, None]
        archive.fitness[cells] = fitness.gather(0, believed)[0]
        self.predicted[cells] = predicted.gather(0, believed)[0].long()
        self._confirmed[cells] = archive.births[cells]


def check_room(classes: int, shape: Shape) -> None:
    """A run holds several copies of its images: the archive, a snapshot and the result."""
    if (most := MOST_IMAGE_BYTES // math.prod(shape)) < classes:
        raise InputError(
            f"Images of {shape_text(shape)} for {classes:,} classes would take too much memory. "
            f"Choose at most {most:,} at a time (classes= or --classes)."
        )
