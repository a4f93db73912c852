"""The arguments that several commands take."""

from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from evo_attack.settings import AttackSettings, EngineSettings, ModelSettings

if TYPE_CHECKING:
    from evo_attack.models.model import Model

METHOD, SEARCH, IMAGES, MODEL, ENGINE, OUTPUT = (
    Group.create_ordered(name)
    for name in ("Method", "Search", "Images", "Model", "Engine", "Output")
)


def flattened(group: Group) -> Parameter:
    return Parameter(name="*", group=group, negative=())


@dataclass(frozen=True)
class Output:
    """Where results go.

    Attributes:
        out: The folder for the results; by default a new one under runs/. An interrupted run in
            it is resumed.
        json: Print the summary as JSON.
    """

    out: Path | None = None
    json: bool = False

    def folder(self, command: str) -> Path:
        stem = f"runs/{command}-{datetime.now():%Y%m%d-%H%M%S}"
        names = (Path(f"{stem}-{number}" if number else stem) for number in count())
        return self.out or next(path for path in names if not path.exists())


ModelSpec = Annotated[
    str,
    Parameter(
        help="demo:cifar10, demo:mnist, timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, "
        "package.module:factory, model.pt2, model.onnx, a URL, model.toml or a "
        "training run's folder."
    ),
]
ImagesSpec = Annotated[
    str,
    Parameter(
        help="An image, a folder (flat, with a labels.csv, or with a subfolder per class), a "
        "labels file, an .npz, demo:cifar10, demo:mnist, or such as torchvision:mnist-train."
    ),
]
Labels = Annotated[
    str | None,
    Parameter(
        group=IMAGES,
        help="A labels file, a single image's class, or `predicted` for the model's own "
        "predictions. By default the labels that the images come with.",
    ),
]
Limit = Annotated[int | None, Parameter(group=IMAGES, help="Take only the first so many images.")]
Json = Annotated[
    bool, Parameter(name="--json", negative=(), group=OUTPUT, help="Print the summary as JSON.")
]
Target = Annotated[
    str | None,
    Parameter(
        group=SEARCH,
        help="The class to reach, by number or name; `random`; or `all` for one search per wrong "
        "class. By default any wrong class.",
    ),
]
FailUnder = Annotated[
    tuple[str, ...],
    Parameter(
        group=OUTPUT,
        negative=(),
        show_default=False,
        help="Exit with 3 if a robust accuracy is below this share, such as 0.3, or linf=0.3 for "
        "one kind of threat.",
    ),
]
AttackOptions = Annotated[AttackSettings | None, flattened(SEARCH)]
ModelOptions = Annotated[ModelSettings | None, flattened(MODEL)]
EngineOptions = Annotated[EngineSettings | None, flattened(ENGINE)]
OutputOptions = Annotated[Output | None, flattened(OUTPUT)]


def load(spec: str, settings: ModelSettings | None) -> "Model":
    from evo_attack.models.loading import load_model

    return load_model(spec, **changed(settings))


def changed(settings: Any) -> dict[str, Any]:
    """The fields of a settings dataclass that differ from their defaults."""
    usual = {} if settings is None else asdict(type(settings)())
    return {name: value for name in usual if (value := getattr(settings, name)) != usual[name]}
