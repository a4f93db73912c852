"""The evaluator of a fooling run: it keeps the limits and confirms the elites."""

import math
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
from torch import Generator, Tensor

from evo_attack.data.classes import NONE, require_known
from evo_attack.data.image_format import Shape, shape_text
from evo_attack.errors import InputError
from evo_attack.evolve.archive import Archive
from evo_attack.evolve.evaluator import REPEATS, Evaluator, require_images
from evo_attack.oracle.answers import ABSENT
from evo_attack.oracle.counting import UNLIMITED, Oracle
from evo_attack.settings import FoolingLimits

MOST_IMAGE_BYTES = 2**29
Draw = Callable[[Any], Tensor]
_FLAGS = ("generation", "saw_invalid", "moved", "cut_off")


class ArchiveEvaluator(Evaluator):
    """Fitness is the log-probability of the cell's class.

    Attributes:
        predicted: (cells,) the model's top class for each confirmed elite, or else NONE.
        unfinished: The cells that are short of the confidence asked for.
        shown: (children, classes) what the latest generation's answers showed. None for logits,
            which hide nothing.
    """

    def __init__(
        self, oracle: Oracle, generator: Generator, classes: Tensor | None, limits: FoolingLimits
    ) -> None:
        super().__init__(oracle, generator)
        self.limits, self._chosen = limits, classes
        oracle.open(1, limits.budget or UNLIMITED)
        self._kind = oracle.output_kind
        self.generation, self.active = 0, torch.arange(1, device=oracle.device)
        self.shown: Tensor | None = None
        self.over = self.saw_invalid = self.moved = self.cut_off = False
        self._all_valid = torch.ones((), dtype=torch.bool, device=oracle.device)

    @property
    def running(self) -> bool:
        return not self.over

    @property
    def hidden(self) -> Tensor:
        """(cells,) whether no answer has given the class any probability."""
        return (self.archive.fitness - ABSENT).abs() < 1e-3

    @property
    def confidence(self) -> Tensor:
        """On the host. NaN for a model that gives only labels."""
        return self._as_confidence(self.archive.fitness.cpu().double())

    def _as_confidence(self, fitness: Tensor) -> Tensor:
        return fitness.exp() + (0 if self.oracle.graded else torch.nan)

    @property
    def is_confirmed(self) -> Tensor:
        return self.archive.births == self._confirmed

    def _rounds(self, images: int) -> int:
        """A second label can be the same by luck."""
        if self.oracle.varies:
            return REPEATS
        return 1 if self.oracle.graded else math.ceil(REPEATS / images)

    def affordable(self, wanted: int) -> int:
        """How many children fit, with enough left to confirm every elite that could result."""
        left = self.oracle.left_in_budget
        if self.generation == 0:
            return min(wanted, left // 2)
        repeats, cells = self._rounds(len(self.classes)), len(self.classes)
        if left - wanted >= repeats * cells:
            return wanted
        elites = len(self.archive.births.unique())
        return min(
            wanted, max(0, left - repeats * cells, (left - repeats * elites) // (1 + repeats))
        )

    def evaluate(self, children: Any, render: Draw) -> Tensor:
        """(children, cells) fitness; minus infinity where the model gave NaN or infinity."""
        outputs = [self.oracle.outputs(images) for images in self._drawn(children, render)]
        return self.judge(torch.cat(outputs) if len(outputs) > 1 else outputs[0])

    def judge(self, outputs: Tensor) -> Tensor:
        """The same, from the model's numbers for a generation."""
        fitness = self._fitness(outputs)
        if not self.moved:
            earlier = self.archive.fitness if self.generation else fitness[0]
            self.moved = bool((fitness != earlier).any())
        return fitness

    def settle(
        self, render: Callable[..., Tensor], retire: Callable[[Tensor], None]
    ) -> dict[str, float]:
        self.generation += 1
        fitness = self._take_stock()
        if self._is_over():
            self._confirm_elites(render)
            fitness = self._take_stock()
            self.over = self._is_over()
        confidence = self._as_confidence(fitness).tolist()
        spread = {"median": median(confidence), "least": min(confidence), "most": max(confidence)}
        return {"queries": self.oracle.answered, **spread}

    def _take_stock(self) -> Tensor:
        """The archive's fitness on the host, with all else that it must know, in one wait."""
        fetched = self.archive.fetch_fitness(self._all_valid.float()[None]).double()
        fitness, self.saw_invalid = fetched[:-1], self.saw_invalid or not fetched[-1]
        # A little above the goal, so that it still holds once rounded to float32.
        goal = math.log(self.limits.confidence) + 1e-7 if self.limits.confidence else math.inf
        self.unfinished = (fitness < goal).nonzero()[:, 0].to(self.oracle.device)
        return fitness

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All but the genomes that a run needs to go on from the end of this generation."""
        archive = self.archive
        tensors = {"fitness": archive.fitness, "births": archive.births}
        tensors |= {"predicted": self.predicted, "confirmed": self._confirmed}
        flags = {name: getattr(self, name) for name in _FLAGS}
        return tensors, flags | {"offered": archive.offered, "running": self.running}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self._open_archive()
        self.archive.fitness, self.archive.births = tensors["fitness"], tensors["births"]
        self.archive.offered, self.over = values["offered"], not values["running"]
        self.predicted, self._confirmed = tensors["predicted"], tensors["confirmed"]
        for name in _FLAGS:
            setattr(self, name, values[name])
        self._take_stock()

    def reconsider_limits(self) -> None:
        if self.over and not self._is_over():
            self.over = self.cut_off = False

    def _is_over(self) -> bool:
        out_of_time = self.generation == self.limits.generations or self.affordable(1) == 0
        return out_of_time or len(self.unfinished) == 0

    def _drawn(self, genomes: Any, render: Draw) -> Iterator[Tensor]:
        size = self.oracle.chunk_size
        for start in range(0, len(genomes), size):
            images = render(some := genomes[start : start + size])
            require_images(images, len(some), self.oracle.shape)
            yield images

    def _fitness(self, outputs: Tensor) -> Tensor:
        oracle = self.oracle
        if not hasattr(self, "archive"):
            self._open_archive()
        if self._kind != oracle.output_kind:
            # The outputs were not the probabilities that they seemed: earlier fitness is void.
            self._kind = oracle.output_kind
            self.archive.fitness.fill_(-torch.inf)
        answers = oracle.read(outputs)
        oracle.note_grades(answers)
        self.shown = answers.shown & answers.valid[:, None] if answers.normalised else None
        self._all_valid = answers.valid.all() & self._all_valid
        scores = answers.scores if answers.normalised else _exact_log_softmax(answers.scores)
        fitness = scores[:, self.classes].float()
        return fitness.where(answers.valid[:, None], -torch.inf)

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

    def _confirm_elites(self, render: Draw) -> None:
        """Ask again about each new elite, once however many cells it holds, and believe that."""
        archive, oracle = self.archive, self.oracle
        cells = (~self.is_confirmed).nonzero()[:, 0]
        if len(cells) == 0:
            return
        genomes, elite = archive.distinct(cells)

        def judge(outputs: Tensor) -> Tensor:
            latest = self._fitness(outputs)[elite, cells]
            change = (latest - archive.fitness[cells]).nan_to_num(0, 0, 0).abs()
            oracle.note_repeat(change > 50 * oracle.rounding * (1 - latest))
            return latest

        images = torch.cat(list(self._drawn(genomes, render)))
        confirmation = self._confirm(images, None, judge, image_of=elite)
        archive.fitness[cells] = confirmation.believed
        self.predicted[cells] = oracle.read(confirmation.outputs).predicted
        self._confirmed[cells] = archive.births[cells]


def _exact_log_softmax(logits: Tensor) -> Tensor:
    """Summed without the top class, so that single precision tells near certainties apart."""
    top, place = logits.max(1, keepdim=True)
    shifted = logits - top
    return shifted - shifted.exp().scatter_(1, place, 0).sum(1, keepdim=True).log1p_()


def log_odds(fitness: Tensor) -> Tensor:
    """On this scale a gain near certainty counts as much as any other."""
    return fitness - (-fitness.clamp(max=-1e-15).expm1()).log()


def check_room(classes: int, shape: Shape) -> None:
    """A run holds several copies of its images: the archive, a snapshot and the result."""
    if (most := MOST_IMAGE_BYTES // math.prod(shape)) < classes:
        raise InputError(
            f"Images of {shape_text(shape)} for {classes:,} classes would take too much memory. "
            f"Choose at most {most:,} at a time (classes= or --classes)."
        )
