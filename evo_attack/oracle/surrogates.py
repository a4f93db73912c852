"""The attacker's own models. Each has an oracle to itself, so its passes are never queries."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError, ModelError, NoGradients
from evo_attack.models.devices import default_batch_size
from evo_attack.models.model import Model
from evo_attack.models.session import Session, open_session
from evo_attack.oracle.answers import OutputKind
from evo_attack.oracle.counting import UNLIMITED, Oracle
from evo_attack.oracle.gradients import differentiate
from evo_attack.oracle.statistics import QueryStats
from evo_attack.settings import EngineSettings

BACKWARD_MEMORY = 4
"""How many times more of a GPU's memory a pass there and back takes than a query."""


class Surrogate:
    """It takes [0, 1] images of its own `shape`, and gives a row of scores or features for each.

    Attributes:
        places: For each of the victim's classes, the output of the same name, or -1. It is empty
            unless both have names.
    """

    def __init__(self, session: Session, shape: Shape, victim: Classes) -> None:
        model, self.seconds = session.model, 0.0
        self.name, self.shape = model.name, model.shape or shape
        if model.shape is None and model.format.likely_channels in (1, 3):
            self.shape = (model.format.likely_channels, shape[1], shape[2])
        named = victim.are_words and model.classes.are_words
        self.places = victim.places_in(model.classes) if named else []
        batch_size = default_batch_size(self.shape, session.device)
        batch_size //= 1 if session.device.type == "cpu" else BACKWARD_MEMORY
        engine = EngineSettings(max(batch_size, model.batch_limits[0]))
        self._oracle = Oracle(session, self.shape, engine, reads_classes=False, classes_needed=None)
        self._oracle.open(1, UNLIMITED)
        self._kind = OutputKind(model.outputs)
        self._check()

    @property
    def passes(self) -> int:
        return self._oracle.sent

    @property
    def chunk_size(self) -> int:
        """How many images to prepare for it at a time."""
        return 4 * self._oracle.batch_size

    def scores(self, images: Tensor) -> Tensor:
        """(N, outputs). Probabilities come as their logarithms."""
        with self._passing():
            outputs = self._pooled(self._oracle.outputs(images))
        self._kind.observe(outputs)
        return self._kind.read(outputs).scores.float()

    def gradient(self, images: Tensor, weights: Tensor) -> Tensor:
        """Of the sum of its scores, times (N, outputs) weights."""

        def objective(outputs: Tensor, part: slice) -> Tensor:
            return self._kind.read(self._pooled(outputs)).scores * weights[part]

        with self._passing():
            return differentiate(self._oracle, images, None, objective)[1]

    def _pooled(self, outputs: Tensor) -> Tensor:
        """A feature map is averaged over its places, and a transformer's over its tokens."""
        outputs = outputs.view(len(outputs), *(self._oracle.output_shape or [1]))
        if outputs.ndim == 3 and min(outputs.shape[1:]) > 1:
            return outputs.mean(1)
        return outputs.flatten(2).mean(2) if outputs.ndim > 3 else outputs.flatten(1)

    def _check(self) -> None:
        """Before any query is paid for."""
        ramp = torch.linspace(0.2, 0.8, self.shape[2], device=self._oracle.device)
        images = torch.stack([ramp, 1 - ramp.square()])[:, None, None].expand(-1, *self.shape)
        try:
            self.gradient(images, self.scores(images))
        except ModelError as error:
            raise InputError(str(error)) from error

    @contextmanager
    def _passing(self) -> Iterator[None]:
        began, cudnn = time.perf_counter(), torch.backends.cudnn
        # A resumed run must propose the same images again, or it pays for their answers twice.
        before, cudnn.deterministic = cudnn.deterministic, True
        try:
            yield
        except NoGradients as reason:
            raise InputError(f"{self.name} cannot be a surrogate: {reason}.") from reason
        except (ModelError, InputError) as error:
            raise ModelError(f"The surrogate {self.name} cannot be used. {error}") from error
        finally:
            cudnn.deterministic = before
        if self._oracle.device.type == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize(self._oracle.device)
        self.seconds += time.perf_counter() - began


@dataclass(frozen=True)
class Surrogates:
    """False if there are none. `passes` is how many a query is worth."""

    members: Sequence[Surrogate]
    passes: int

    def __len__(self) -> int:
        return len(self.members)

    def stats(self) -> QueryStats:
        return QueryStats(
            surrogate_passes=sum(member.passes for member in self.members),
            surrogate_seconds=sum(member.seconds for member in self.members),
        )


@contextmanager
def open_surrogates(
    models: Sequence[Model], victim: Session, shape: Shape, passes: int
) -> Iterator[Surrogates]:
    """On the victim's device, for its images of this shape."""
    with ExitStack() as stack:
        sessions = (stack.enter_context(open_session(own, str(victim.device))) for own in models)
        yield Surrogates([Surrogate(own, shape, victim.model.classes) for own in sessions], passes)
