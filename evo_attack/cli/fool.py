"""The command for fooling images."""

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import evo_attack as ea
from evo_attack.cli import options
from evo_attack.cli.dry_run import print_costs
from evo_attack.cli.replay import replay_rows, save_replay
from evo_attack.cli.terminal import ExitCode, print_closing, print_table, progress_bar
from evo_attack.errors import InputError, require_integer
from evo_attack.fooling.encodings import CPPN, ENCODINGS, Direct, Encoding, Shapes
from evo_attack.results.formatting import confidence_goal, percent, query_rows, share
from evo_attack.settings import EngineSettings, FoolingLimits, LocalEngineSettings

if TYPE_CHECKING:
    from evo_attack.results.fooling import Fooled

EncodingName = Literal["shapes", "direct", "cppn", "gradient"]


@dataclass(frozen=True, kw_only=True)
class _AnyEncoding(Direct, CPPN, options.Remembering):  # type: ignore[misc]  # two paper()s
    """The options of all encodings, since `--encoding` chooses between them."""

    rate: Annotated[float, Parameter(name="--mutation-rate")] = Direct.rate  # --rate is a server's

    def chosen(self, name: str | None, paper: bool) -> Encoding | None:
        """With no name, it is the first of shapes and direct that has the options given."""
        if name is None and not (paper or self.given):
            return None
        name = name or ("direct" if paper or self._foreign_to(Shapes) else "shapes")
        kind: Any = ENCODINGS[name]
        if paper and not hasattr(kind, "paper"):
            raise InputError(f"--paper does not apply to --encoding {name}.")
        for key in self._foreign_to(kind):
            option = "mutation-rate" if key == "rate" else key.replace("_", "-")
            raise InputError(f"--{option} does not apply to --encoding {name}.")
        return replace(kind.paper() if paper else kind(), **self.given)

    def _foreign_to(self, kind: type[Encoding]) -> set[str]:
        return self.given.keys() - {field.name for field in fields(kind)}


def fool(
    model: options.ModelSpec,
    /,
    *,
    encoding: Annotated[EncodingName | None, Parameter(group=options.METHOD)] = None,
    paper: Annotated[bool, Parameter(group=options.METHOD, negative=())] = False,
    operators: Annotated[_AnyEncoding | None, options.flattened(options.METHOD)] = None,
    classes: Annotated[str | None, Parameter(group=options.SEARCH)] = None,
    limits: Annotated[FoolingLimits | None, options.flattened(options.SEARCH)] = None,
    seed: Annotated[int, Parameter(group=options.SEARCH)] = 0,
    runs: Annotated[int, Parameter(group=options.SEARCH)] = 1,
    transfer_to: Annotated[str | None, Parameter(group=options.OUTPUT)] = None,
    model_settings: options.ModelOptions = None,
    engine: options.EngineOptions = None,
    dry_run: options.DryRun = False,
    output: options.OutputOptions = None,
) -> ExitCode:
    """Evolve, for each class, a meaningless image that the model is sure of.

    Args:
        encoding: `shapes`, the default, evolves paintings, `direct` noise and `cppn` regular
            patterns. `gradient` is the white-box yardstick.
        paper: Start from the settings of Nguyen, Yosinski and Clune.
        classes: The classes to evolve, by number or name, with commas between. By default all.
        seed: Fixes the result on a given device.
        runs: So many independent runs, with seeds counted up from `seed`. They share batches.
        transfer_to: A second model, on which to try the finished images.
    """
    require_integer("runs", runs)
    chosen = (operators or _AnyEncoding()).chosen(encoding, paper)
    output, engine = output or options.Output(), engine or EngineSettings()
    if dry_run:
        with progress_bar("fool"):
            loaded = options.load(model, model_settings)
        from evo_attack.tasks.dry_run import fooling_cost

        limits = limits or FoolingLimits()
        cost = fooling_cost(loaded, chosen or Shapes(), limits, engine)
        return print_costs([cost], limits.max_queries, output, runs)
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
                f"{fooled.encoding.name} images for {loaded.name}",
                fooled,
                replay_rows(transfer) if transfer else [],
            )
    if runs > 1 and not output.json:
        from evo_attack.results.fooling import spread_verdict

        print(*spread_verdict(summaries))
        print_closing([], arguments["out"])
    if output.json:
        print(json.dumps(summaries if runs > 1 else summaries[0], indent=2))
    return ExitCode.DONE


def print_fooled(title: str, fooled: Fooled, more_rows: list[tuple[str, str]]) -> None:
    summary = fooled.summary()
    graded = summary["median_confidence"] is not None
    goal = confidence_goal(summary)
    median, least = percent(summary["median_confidence"]), percent(summary["least_confidence"])
    on_top = int((fooled.predicted == fooled.classes).sum())
    rows = [
        (
            f"Classes at {goal}" if goal else "Classes reached",
            share(summary["fooled"], summary["classes"]),
        ),
        *([("At any confidence", share(on_top, summary["classes"]))] if goal else []),
        ("Confidence", f"median {median}, least {least}" if graded else median),
        ("Generations", f"{summary['generations']:,}"),
    ]
    print_table(title, rows + query_rows(summary) + more_rows)
    print_closing(summary["notes"], fooled.folder)
