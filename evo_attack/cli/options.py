"""The arguments that several commands take."""

import gc
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from cyclopts import Group, Parameter

import evo_attack as ea
from evo_attack.settings import (
    MODEL_FORMS,
    AttackSettings,
    EngineSettings,
    LocalEngineSettings,
    ModelSettings,
    ServerSettings,
)

if TYPE_CHECKING:
    from evo_attack.models.model import Model

METHOD, SEARCH, IMAGES, MODEL, ENGINE, OUTPUT, SERVER = (
    Group.create_ordered(name)
    for name in ("Method", "Search", "Images", "Model", "Engine", "Output", "Model behind a URL")
)


def flattened(group: Group) -> Parameter:
    return Parameter(name="*", group=group, negative=())


class Remembering:
    """Knows which options were typed: those override a file or a preset, even at their defaults."""

    given: dict[str, Any]

    def __new__(cls, **given: Any) -> Self:
        options = super().__new__(cls)
        object.__setattr__(options, "given", given)
        return options


class TypedServerSettings(ServerSettings, Remembering):
    pass


@dataclass(frozen=True, kw_only=True)
class TypedModelSettings(ModelSettings, Remembering):
    server: Annotated[TypedServerSettings | None, flattened(SERVER)] = None


class TypedAttackSettings(AttackSettings, Remembering):
    pass


@dataclass(frozen=True)
class Output:
    """Where results go.

    Attributes:
        out: The folder for the results; by default a new one under runs/. An interrupted run in
            it is resumed, and one whose limits are raised goes on.
        json: Print the summary as JSON.
    """

    out: Path | None = None
    json: bool = False

    def folder(self, command: str) -> Path:
        stem = f"runs/{command}-{datetime.now():%Y%m%d-%H%M%S}"
        names = (Path(f"{stem}-{number}" if number else stem) for number in count())
        return self.out or next(path for path in names if not path.exists())


ModelSpec = Annotated[str, Parameter(help=f"{MODEL_FORMS}.")]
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
        help="A labels file, one class for all the files, or `predicted` for the model's own "
        "predictions. By default the labels that the images come with.",
    ),
]
Limit = Annotated[
    int | None,
    Parameter(
        group=IMAGES,
        help="Take a sample of so many images, spread over the classes and fixed by --seed.",
    ),
]
First = Annotated[int | None, Parameter(group=IMAGES, help="Take the first so many images.")]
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
CriterionText = Annotated[
    str | None,
    Parameter(
        group=SEARCH,
        help="What counts as fooled, in place of a wrong top class: `top5` for the true class "
        "out of the top 5. For a multi-label model, `label` for any label crossing 0.5, or "
        "such as `label:dog:0.3`.",
    ),
]
MaskSpec = Annotated[
    str | None,
    Parameter(
        group=SEARCH,
        help="Where the images may change: a picture that is white there, or a box as "
        "left,top,right,bottom in the pixels of the model's input.",
    ),
]
StartsSpec = Annotated[
    str | None,
    Parameter(
        group=SEARCH,
        help="IMAGES that already fool the model, for searches by labels to begin from: one per "
        "image, or any to choose from. With a target, by default the run's other images.",
    ),
]
SurrogateSpecs = Annotated[
    tuple[str, ...],
    Parameter(
        group=SEARCH,
        negative=(),
        show_default=False,
        help="A MODEL with gradients that the attacker has, or `auto` for a public one. It "
        "proposes changes, and its passes are not queries. Repeat the option for several.",
    ),
]
FailUnder = Annotated[
    tuple[str, ...],
    Parameter(
        group=OUTPUT,
        negative=(),
        show_default=False,
        help="Exit with 3 if a robust accuracy is below this share, such as 0.3, or linf=0.3 for "
        "one kind of threat. 0.3@MODEL applies to one model, by its name or its place from 1. Exit "
        "with 4 if the searches could not tell.",
    ),
]
Baseline = Annotated[
    Path | None,
    Parameter(
        group=OUTPUT,
        help="An earlier run's folder. Take its images, show before and after, and exit with 3 if "
        "the model is clearly worse.",
    ),
]
DryRun = Annotated[
    bool,
    Parameter(
        group=OUTPUT,
        negative=(),
        help="Print the most queries and requests that the run could take, and send no image.",
    ),
]
AttackOptions = Annotated[TypedAttackSettings | None, flattened(SEARCH)]
ModelOptions = Annotated[TypedModelSettings | None, flattened(MODEL)]
LocalEngineOptions = Annotated[LocalEngineSettings | None, flattened(ENGINE)]
EngineOptions = Annotated[EngineSettings | None, flattened(ENGINE)]
OutputOptions = Annotated[Output | None, flattened(OUTPUT)]


def load(spec: str, settings: TypedModelSettings | None) -> Model:
    """The first call imports torch: a million lasting objects, which the collector may skip."""
    options = given(settings)
    options |= given(options.pop("server", None))
    gc.disable()
    try:
        return ea.load_model(spec, **options)
    finally:
        gc.freeze()
        gc.enable()


def given(options: Remembering | None) -> dict[str, Any]:
    return {} if options is None else dict(options.given)
