"""One subcommand per method, with options and help taken from the method's dataclass."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import evo_attack as ea
from evo_attack.cli import options
from evo_attack.cli.dry_run import print_attacks_cost
from evo_attack.cli.gate import Gate, parse_gate
from evo_attack.cli.terminal import ExitCode, print_closing, print_table, progress_bar
from evo_attack.errors import require_integer
from evo_attack.methods.base import Method
from evo_attack.methods.with_gradients import APGD
from evo_attack.results.formatting import (
    NOT_AVAILABLE,
    classes_covered,
    clean_accuracy,
    conditions,
    median_distance,
    query_rows,
    share,
    target_matrix,
    within,
)
from evo_attack.settings import AttackSettings, EngineSettings

if TYPE_CHECKING:
    from evo_attack.results.attack import Result

Runs = Annotated[
    int,
    Parameter(
        group=options.SEARCH,
        help="So many runs on the same images, with seeds counted up from --seed. They share "
        "--max-queries, and an image is robust only if it is in all of them.",
    ),
]
MOST_IN_A_MATRIX = 10


@dataclass(frozen=True)
class _TypedAPGD(APGD):
    runs: Annotated[int | None, Parameter(name="--restarts")] = None  # --runs repeats an attack


def attack_command(method_type: type[Method]) -> Callable[..., ExitCode]:
    def command(
        model: options.ModelSpec,
        images: options.ImagesSpec,
        /,
        *,
        method: Method | None = None,
        target: options.Target = None,
        criterion: options.CriterionText = None,
        mask: options.MaskSpec = None,
        starts: options.StartsSpec = None,
        surrogate: options.SurrogateSpecs = (),
        settings: options.AttackOptions = None,
        labels: options.Labels = None,
        limit: options.Limit = None,
        first: options.First = None,
        model_settings: options.ModelOptions = None,
        engine: options.EngineOptions = None,
        runs: Runs = 1,
        fail_under: options.FailUnder = (),
        baseline: options.Baseline = None,
        dry_run: options.DryRun = False,
        output: options.OutputOptions = None,
    ) -> ExitCode:
        require_integer("runs", runs)
        method = method_type(**asdict(method)) if is_dataclass(method) else method_type()
        chosen = options.given(settings)
        output, engine = output or options.Output(), engine or EngineSettings()
        gate = Gate(parse_gate(fail_under, [method.threat.name], [model]), baseline)
        chosen |= gate.sample(output.out, limit, first, chosen.get("seed"))
        folder = output.folder(method_type.name).expanduser().absolute()
        if dry_run:
            with progress_bar(method_type.name):
                loaded = options.load(model, model_settings)
            searches = [(method, chosen.get("budget", AttackSettings.budget))]
            return print_attacks_cost(
                [loaded], images, labels, searches, chosen | {"target": target, "starts": starts},
                engine, output, runs,
            )  # fmt: skip
        with progress_bar(method_type.name) as progress:
            loaded = options.load(model, model_settings)
            chosen |= asdict(engine) | {"out": folder, "progress": progress}
            chosen.update(
                target=target, criterion=criterion, mask=mask, starts=starts, surrogate=surrogate
            )
            if runs == 1:
                results = [ea.attack(loaded, images, labels, method, **chosen)]
            else:
                seeds = range(chosen["seed"], chosen.pop("seed") + runs)
                results = ea.attack_many(loaded, images, labels, method, seeds=seeds, **chosen)
        summary = results[0].summary()
        title = f"{summary['threat']} against {loaded.name}{conditions(summary)}"
        show = partial(print_result, title, results[0])
        if runs > 1:
            from evo_attack.results.seeds import across_seeds

            summary = across_seeds(results)
            show = partial(print_spread, title, summary, folder)
        case = summary | {"model": loaded.name, "place": 1, "family": method.threat.name}
        return gate.conclude(folder, summary, [case], output.json, show)

    typed: Any = _TypedAPGD if method_type is APGD else method_type
    own_options: Any = Annotated[typed | None, options.flattened(options.METHOD)]
    command.__annotations__["method"] = own_options
    command.__name__ = method_type.name
    command.__doc__ = (inspect.getdoc(method_type) or "").partition("\n\n")[0]
    return command


def print_result(title: str, result: Result) -> None:
    summary = result.summary()
    success = share(summary["fooled"], summary["attacked"])
    if interval := summary["success_interval"]:
        success += f", 95% interval {interval[0]:.1%} to {interval[1]:.1%}"
    rows = [
        ("Clean accuracy", clean_accuracy(summary, summary["answered"])),
        (f"Fooled {within(summary)}", success),
        (f"Robust accuracy {within(summary)}", share(summary["robust"], summary["judged"])),
    ]
    if summary["inconclusive"]:
        rows.append(
            ("Inconclusive, so not robust", share(summary["inconclusive"], summary["judged"]))
        )
    if summary["reads_classes"]:
        rows.append(("Classes covered", classes_covered(summary)))
    if len(result) > summary["images"]:
        reached = share(summary["images_fooled"], summary["correct"])
        rows.insert(2, ("Images sent to at least one target", reached))
    if summary["fooled"]:
        median, mean = summary["median_queries_to_fool"], summary["mean_queries_to_fool"]
        rows.append(("Queries to the first success", f"median {median:,.0f}, mean {mean:,.0f}"))
        confidence = summary["mean_confidence"]
        shown = NOT_AVAILABLE if confidence is None else f"mean {confidence:.1%}"
        rows += [] if summary["criterion"] else [("Confidence in the wrong class", shown)]
        if summary["distance_by_queries"]:
            rows.append(("Least distance", median_distance(summary)))
        rows.append(("RMS distortion", f"mean {summary['mean_distortion']:.4f}"))
    if summary["errors"]:
        rows.append(("Errors", f"{summary['errors']:,}"))
    print_table(title, rows + query_rows(summary))
    if result.settings["target"] == "all" and summary["attacked"]:
        from evo_attack.results.base import rows_of

        lines = compress(rows_of(result.table()), result.attacked.tolist())
        headings, *matrix = target_matrix(lines, MOST_IN_A_MATRIX)
        # A terminal has room for the targets' numbers alone.
        numbers = {name: str(at) for at, name in enumerate(result.classes.names)}
        matrix = [[" ".join(dict.fromkeys([numbers[own], own])), *rates] for own, *rates in matrix]
        headings = [headings[0], *(numbers[name] for name in headings[1:])]
        print_table("Fooled (%), from each true class to each target", matrix, headings)
    print_closing(summary["notes"], result.folder)


def print_spread(title: str, summary: dict[str, Any], folder: Path) -> None:
    from evo_attack.results.seeds import SPREAD_COLUMNS, spread_rows, worst_case_in_words

    if rows := spread_rows(summary):
        print_table(f"{title}, in {len(summary['seeds'])} runs", rows, SPREAD_COLUMNS)
    print(worst_case_in_words(summary))
    print_table("Cost", query_rows(summary))
    print_closing(summary["notes"], folder)
