"""The commands for fooling images."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

import evo_attack as ea
from evo_attack.cli import options
from evo_attack.cli.replay import replay_rows, save_replay
from evo_attack.cli.terminal import ExitCode, print_closing, print_table, progress_bar
from evo_attack.errors import InputError, require_integer
from evo_attack.fooling.encodings import CPPN, Direct, Encoding
from evo_attack.results.formatting import percent, query_rows, share
from evo_attack.settings import EngineSettings, FoolingLimits, LocalEngineSettings

if TYPE_CHECKING:
    from evo_attack.results.fooling import Fooled


@dataclass(frozen=True, kw_only=True)
class _EitherEncoding(Direct, CPPN, options.Remembering):  # type: ignore[misc]  # two paper()s
    """The options of both encodings, since `--encoding` chooses between them."""

    rate: Annotated[float, Parameter(name="--mutation-rate")] = Direct.rate  # --rate is a server's

    def chosen(self, name: str, paper: bool) -> Encoding:
        kind = Direct if name == "direct" else CPPN
        for key in self.given.keys() - {field.name for field in fields(kind)}:
            option = "mutation-rate" if key == "rate" else key.replace("_", "-")
            raise InputError(f"--{option} does not apply to --encoding {name}.")
        return replace(kind.paper() if paper else kind(), **self.given)


def fool(
    model: options.ModelSpec,
    /,
    *,
    encoding: Annotated[Literal["direct", "cppn"], Parameter(group=options.METHOD)] = "direct",
    paper: Annotated[bool, Parameter(group=options.METHOD, negative=())] = False,
    operators: Annotated[_EitherEncoding | None, options.flattened(options.METHOD)] = None,
    classes: Annotated[str | None, Parameter(group=options.SEARCH)] = None,
    limits: Annotated[FoolingLimits | None, options.flattened(options.SEARCH)] = None,
    seed: Annotated[int, Parameter(group=options.SEARCH)] = 0,
    runs: Annotated[int, Parameter(group=options.SEARCH)] = 1,
    transfer_to: Annotated[str | None, Parameter(group=options.OUTPUT)] = None,
    model_settings: options.ModelOptions = None,
    engine: options.EngineOptions = None,
    output: options.OutputOptions = None,
) -> ExitCode:
    """Evolve, for each class, a meaningless image that the model is sure of.

    Args:
        encoding: `direct` evolves noise, and `cppn` regular patterns.
        paper: Start from the settings of Nguyen, Yosinski and Clune.
        classes: The classes to evolve, by number or name, with commas between. By default all.
        seed: Fixes the result on a given device.
        runs: So many independent runs, with seeds counted up from `seed`.
        transfer_to: A second model, on which to try the finished images.
    """
    require_integer("runs", runs)
    chosen = (operators or _EitherEncoding()).chosen(encoding, paper)
    output, engine = output or options.Output(), engine or EngineSettings()
    with progress_bar("fool") as progress:
        second = options.load(transfer_to, None) if transfer_to else None
        loaded = options.load(model, model_settings)
        arguments = asdict(limits or FoolingLimits()) | asdict(engine)
        arguments.update(out=output.folder("fool"), progress=progress)
        arguments["classes"] = (
            None if classes is None else [name.strip() for name in classes.split(",")]
        )
        if runs == 1:
            results = [ea.fool(loaded, None, chosen, seed=seed, **arguments)]
        else:
            results = ea.fool_many(
                loaded, None, chosen, seeds=range(seed, seed + runs), **arguments
            )
        local = {field.name: getattr(engine, field.name) for field in fields(LocalEngineSettings)}
        transfers = [
            ea.replay(fooled, second, **local).summary() if second else None for fooled in results
        ]
        for fooled, transfer in zip(results, transfers, strict=True):
            if transfer and fooled.folder:
                save_replay(fooled.folder, transfer)
        if second and runs > 1:
            ea.write_report(arguments["out"])
    summaries = []
    for fooled, transfer in zip(results, transfers, strict=True):
        extra = {"folder": str(fooled.folder)} | ({"transfer": transfer} if transfer else {})
        summaries.append(fooled.summary() | extra)
        if not output.json:
            print_fooled(
                f"{encoding} images for {loaded.name}",
                fooled,
                replay_rows(transfer) if transfer else [],
            )
    if output.json:
        print(json.dumps(summaries if runs > 1 else summaries[0], indent=2))
    return ExitCode.DONE


def print_fooled(title: str, fooled: "Fooled", more_rows: list[tuple[str, str]]) -> None:
    summary = fooled.summary()
    graded = summary["median_confidence"] is not None
    goal = graded and summary["confidence_goal"]
    median, least = percent(summary["median_confidence"]), percent(summary["least_confidence"])
    rows = [
        (
            f"Classes at {100 * goal:g}%" if goal else "Classes reached",
            share(summary["fooled"], summary["classes"]),
        ),
        ("Confidence", f"median {median}, least {least}" if graded else median),
        ("Generations", f"{summary['generations']:,}"),
    ]
    print_table(title, rows + query_rows(summary) + more_rows)
    print_closing(summary["notes"], fooled.folder)


def redraw(genome: Path, picture: Path, /, *, width: int = 2048, height: int | None = None) -> None:
    """Draw a saved CPPN genome at any size.

    Args:
        genome: A .json file from a run's genomes folder.
        picture: The PNG to write, which must not exist yet.
        width: In pixels.
        height: By default the same as the width.
    """
    require_integer("width", width)
    if picture.suffix.lower() != ".png":
        raise InputError(f"{picture} must end in .png.")
    import cppn
    from evo_attack.data.pictures import to_picture

    try:
        drawn = cppn.render(cppn.load(genome), width if height is None else height, width)
        with picture.open("xb") as file:
            to_picture(drawn[0]).save(file, "PNG")
    except (ValueError, OSError) as error:
        raise InputError(str(error)) from error
    print_closing([], picture)
