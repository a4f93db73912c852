"""Settings that every method shares. Nothing here imports torch."""

import re
import tomllib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from evo_attack.errors import InputError, require_choice, require_integer

Access = str
"""How much of an answer a search sees: "scores", "label", or "top" and a number."""
Outputs = Literal["auto", "logits", "probabilities", "percentages", "labels", "multi-label"]
Layout = Literal["nchw", "nhwc", "nhw", "flat-nchw", "flat-nhwc"]
ChannelOrder = Literal["rgb", "bgr"]
InputType = Literal["torch", "numpy"]
ProtocolName = Literal["v2", "v2-json", "v1", "mlflow", "image", "upload", "json"]
Send = Literal["png", "jpeg", "array"]
MODEL_FORMS = (
    "demo:cifar10, demo:mnist, timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, "
    "package.module:factory, model.pt2, a TorchScript file, model.onnx, a URL, model.toml or a "
    "training run's folder"
)


class Described:
    """Settings that a run records, and holds a resumed run to. `name` defaults to the class's."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    @property
    def built_in(self) -> bool:
        return type(self).__module__.startswith("evo_attack.")

    def describe(self) -> dict[str, Any]:
        """Its name and its fields, or else its public attributes, as plain values."""
        names = [field.name for field in fields(self)] if is_dataclass(self) else vars(self)
        settings = {name: _plain(getattr(self, name)) for name in names if name[0] != "_"}
        return {"name": self.name, **settings}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | Real):
        return value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, Described):
        return value.describe()
    if hasattr(value, "detach"):
        value = value.detach().cpu().double().numpy()
    if hasattr(value, "tobytes"):
        return f"checksum {zlib.crc32(value.tobytes())}"
    return getattr(value, "__qualname__", type(value).__qualname__)


def classes_shown(access: object) -> int | None:
    """How many classes of each answer an `access` shows; None for all."""
    if access in ("scores", "label"):
        return None if access == "scores" else 1
    if not (isinstance(access, str) and re.fullmatch("top[1-9][0-9]{0,8}", access)):
        raise InputError(f"access must be scores, label, or such as top5, not {access!r}.")
    return int(access.removeprefix("top"))


def require_confidence(confidence: object) -> None:
    if confidence is not None and not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
        raise InputError(f"confidence must lie between 0 and 1, such as 0.99, not {confidence!r}.")


def require_jpeg_quality(name: str, quality: int) -> None:
    require_integer(name, quality)
    if quality > 100:
        raise InputError(f"{name} is a quality from 1 to 100, not {quality}.")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """How a model behind a URL is asked.

    Attributes:
        protocol: For a URL that does not show it. `v2` is the Open Inference Protocol, `v1` is
            TensorFlow Serving and KServe v1. The last three post one image at a time: as the
            body, as a multipart upload, or within JSON.
        input_name: The input, upload field or JSON key that takes the image.
        send: The form of the image, where the server leaves that open.
        jpeg_quality: From 1 to 100. Below 100, compression uses up much of a threat's bound.
        body: The whole of a `json` request, with "$image", "$images" or "$data_url" in the image's
            place. For `upload`, the other fields of the form.
        reply_labels: A JMESPath expression for the reply's labels, such as `tags[*].name`.
        reply_scores: The same for its scores.
        signature_name: TensorFlow Serving's, if it is not serving_default.
        datatype: For a server without metadata: FP32 by default, or such as UINT8.
        in_flight: The most requests at a time.
        rate: The most requests a second.
        timeout: The seconds to wait for a reply.
        retries: How often a request is sent again after 429, 502, 503, 504 or no reply. By default
            8 times, and for 10 minutes while the server is starting.
        first_wait: The seconds before the first retry. Each wait is twice the last, up to 30.
        token_env: The name of an environment variable that holds a bearer token.
        token_file: A file that holds a bearer token.
        headers_file: A file of `Name: value` lines, sent with every request.
        ca_file: The certificates to trust in place of the system's.
        proxy: The URL of a proxy to go through. Proxy variables are ignored.
        auth: An `httpx2.Auth` that signs each request, or file.py:name for one.
    """

    protocol: ProtocolName | None = None
    input_name: str | None = None
    send: Send | None = None
    jpeg_quality: int | None = None
    body: str | None = None
    reply_labels: str | None = None
    reply_scores: str | None = None
    signature_name: str | None = None
    datatype: str | None = None
    in_flight: int = 2
    rate: float = 50
    timeout: float = 60
    retries: int | None = None
    first_wait: float = 0.1
    token_env: str | None = None
    token_file: Path | None = None
    headers_file: Path | None = None
    ca_file: Path | None = None
    proxy: str | None = None
    auth: str | None = None

    def __post_init__(self) -> None:
        for name, kind in (("protocol", ProtocolName), ("send", Send)):
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), get_args(kind))
        for name in ("input_name", "reply_labels", "reply_scores", "signature_name", "proxy"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be text.")
        require_integer("in_flight", self.in_flight)
        if self.retries is not None:
            require_integer("retries", self.retries, least=0)
        if self.jpeg_quality is not None:
            require_jpeg_quality("jpeg_quality", self.jpeg_quality)
            if self.send not in (None, "jpeg"):
                raise InputError(f"jpeg_quality cannot go with send={self.send!r}.")
            object.__setattr__(self, "send", "jpeg")
        for name in ("rate", "timeout", "first_wait"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 < float(value) <= 1e6):
                raise InputError(f"{name} must be above 0 and at most a million, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What a model does not say about itself.

    Attributes:
        weights: A .pth, .safetensors or .ckpt file for the network that MODEL builds. Where it
            holds several sets, name one as FILE:KEY. No code in it is run.
        shape: The model's input as channels x height x width, such as 3x32x32. Images of
            another size are brought to it.
        layout: The order of the input's axes. By default nchw, or what the model declares.
        channel_order: `bgr` for a model that takes blue first. mean and std follow this order.
        input_type: What a function takes. By default a tensor, or NumPy if it refuses that.
        input_range: The values for black and white, such as 0,255. By default 0,1.
        mean: Subtracted from those values before the model sees them: one number, or one per
            channel with commas between.
        std: Divides the pixels after that.
        class_names: The class names in the model's order: a file with one per line, names with
            commas between, or just their number.
        outputs: What the model's numbers are. Log-probabilities count as logits. `labels` are
            class numbers, best first, and `multi-label` is a logit for each class on its own.
        output_key: The key or position of the scores, where the model returns several things.
    """

    weights: str | None = None
    shape: str | None = None
    layout: Layout | None = None
    channel_order: ChannelOrder | None = None
    input_type: InputType | None = None
    input_range: str | None = None
    mean: str | None = None
    std: str | None = None
    class_names: str | None = None
    outputs: Outputs | None = None
    output_key: str | None = None


@dataclass(frozen=True)
class LocalEngineSettings:
    """How the model is run.

    Attributes:
        batch_size: The most images in one call to the model. By default it follows from the
            image size, the device and the network.
        device: Such as cpu or cuda:1. By default CUDA, where there is one.
        compile: Run the model through torch.compile, which repays only a long run.
    """

    batch_size: int | None = None
    device: str | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            require_integer("batch_size", self.batch_size)
        if self.device is not None:  # which may be a torch.device
            object.__setattr__(self, "device", str(self.device))


@dataclass(frozen=True)
class EngineSettings(LocalEngineSettings):
    """How and where the model is run.

    Attributes:
        workers: Run the work units on so many local Dask processes, one per GPU if there are any.
        scheduler: Run them on the Dask cluster at this address.
    """

    workers: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers is not None:
            require_integer("workers", self.workers)
            if self.scheduler is not None:
                raise InputError("Give workers or scheduler, not both.")


@dataclass(frozen=True)
class AttackSettings:
    """The limits of an attack.

    Attributes:
        budget: The most queries per image, the clean and the confirming one included.
        seed: Fixes the result on a given device.
        confidence: Go on after the first flip, until the wrong class has this probability.
        access: What the search may see of each answer: scores, label, or such as top5.
        max_queries: The most images that the whole run may send to the model.
        unit_size: How many images are read and attacked together. By default it follows from
            the image size and the device.
        surrogate_passes: The passes through a surrogate that a query is worth. More save queries
            and cost time. By default 2, or 8 for a model behind a URL.
    """

    budget: int = 1000
    seed: int = 0
    confidence: float | None = None
    access: Access = "scores"
    max_queries: int | None = None
    unit_size: int | None = None
    surrogate_passes: int | None = None

    def __post_init__(self) -> None:
        require_integer("budget", self.budget)
        require_integer("seed", self.seed, least=0)
        require_confidence(self.confidence)
        classes_shown(self.access)
        for name in ("max_queries", "unit_size", "surrogate_passes"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))
        if self.confidence is not None and self.access == "label":
            raise InputError("confidence cannot be pursued with access='label', which hides it.")


@dataclass(frozen=True)
class FoolingLimits:
    """What a fooling run may see, and when it stops: at the first limit that it meets.

    Attributes:
        budget: The most queries for the whole run. 40,000 unless generations are given.
        generations: The most generations, the first random one included.
        confidence: Stop once every class has this probability. 0.9999 if no limit is given.
        max_queries: The most images that may be sent to the model, retries included.
        access: What the search may see of each answer: scores, label, or such as top5.
    """

    budget: int | None = None
    generations: int | None = None
    confidence: float | None = None
    max_queries: int | None = None
    access: Access = "scores"

    def __post_init__(self) -> None:
        for name in ("budget", "max_queries"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), least=2)
        if self.generations is not None:
            require_integer("generations", self.generations)
        require_confidence(self.confidence)
        classes_shown(self.access)

    def with_defaults(self) -> FoolingLimits:
        if self.budget is not None or self.generations is not None:
            return self
        return replace(self, budget=40_000, confidence=self.confidence or 0.9999)


def read_toml(path: Path, known: Sequence[str]) -> dict[str, Any]:
    """Keys may be spelt as options are, with hyphens. An unknown one is an error."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 TOML: {error}") from None
    settings = {key.replace("-", "_").lower(): value for key, value in table.items()}
    if len(settings) < len(table):
        raise InputError(f"{path} gives a key twice, in two spellings.")
    for key in settings.keys() - set(known):
        raise InputError(f"{path} has the unknown key {key!r}. Known: {', '.join(known)}.")
    return settings
