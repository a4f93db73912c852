"""Settings that every method shares. Nothing here imports torch."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

from evo_attack.errors import InputError, require_choice, require_integer

Access = Literal["scores", "top5", "label"]
Outputs = Literal["auto", "logits", "probabilities"]


def require_confidence(confidence: object) -> None:
    if confidence is not None and not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
        raise InputError(f"confidence must lie between 0 and 1, such as 0.99, not {confidence!r}.")


@dataclass(frozen=True)
class ModelSettings:
    """What a model does not say about itself.

    Attributes:
        shape: The model's input as channels x height x width, such as 3x32x32. Images of
            another size are brought to it.
        mean: Subtracted from the [0, 1] pixels before the model sees them: one number, or one
            per channel with commas between.
        std: Divides the pixels after that.
        class_names: The class names in the model's order: a file with one per line, names with
            commas between, or just their number.
        outputs: What the model's numbers are. Log-probabilities count as logits.
        output_key: The key or position of the scores, where the model returns several things.
    """

    shape: str | None = None
    mean: str | None = None
    std: str | None = None
    class_names: str | None = None
    outputs: Outputs | None = None
    output_key: str | None = None


@dataclass(frozen=True)
class EngineSettings:
    """How the model is run.

    Attributes:
        batch_size: The most images in one call to the model. By default it follows from the
            image size and the device.
        device: Such as cpu or cuda:1. By default CUDA, where there is one.
        compile: Run the model through torch.compile, which pays off on long GPU runs.
    """

    batch_size: int | None = None
    device: str | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            require_integer("batch_size", self.batch_size)


@dataclass(frozen=True)
class AttackSettings:
    """The limits of an attack.

    Attributes:
        budget: The most queries per image, the clean and the confirming one included.
        seed: Fixes the result on a given device.
        confidence: Go on after the first flip, until the wrong class has this probability.
        access: What the search may see of each answer.
        max_queries: The most images that the whole run may send to the model.
        unit_size: How many images are read and attacked together. By default it follows from
            the image size and the device.
    """

    budget: int = 1000
    seed: int = 0
    confidence: float | None = None
    access: Access = "scores"
    max_queries: int | None = None
    unit_size: int | None = None

    def __post_init__(self) -> None:
        require_integer("budget", self.budget)
        require_integer("seed", self.seed, least=0)
        require_confidence(self.confidence)
        require_choice("access", self.access, get_args(Access))
        for name in ("max_queries", "unit_size"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))
        if self.confidence is not None and self.access == "label":
            raise InputError("confidence cannot be pursued with access='label', which hides it.")


@dataclass(frozen=True)
class FoolingLimits:
    """When a fooling run stops: at the first limit that it meets.

    Attributes:
        budget: The most queries for the whole run. 40,000 unless generations are given.
        generations: The most generations, the first random one included.
        confidence: Stop once every class has this probability. 0.9999 if no limit is given.
    """

    budget: int | None = None
    generations: int | None = None
    confidence: float | None = None

    def __post_init__(self) -> None:
        if self.budget is not None:
            require_integer("budget", self.budget, least=2)
        if self.generations is not None:
            require_integer("generations", self.generations)
        require_confidence(self.confidence)

    def with_defaults(self) -> "FoolingLimits":
        if self.budget is not None or self.generations is not None:
            return self
        return FoolingLimits(40_000, None, self.confidence or 0.9999)
