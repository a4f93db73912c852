"""One subcommand per method, with options and help taken from the method's dataclass."""

import inspect
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import evo_attack as ea
from evo_attack.cli import options
from evo_attack.cli.gate import exit_code, judge, parse_gate, save_gate
from evo_attack.cli.terminal import ExitCode, print_closing, print_table, progress_bar
from evo_attack.methods.base import Method
from evo_attack.results.formatting import (
    NOT_AVAILABLE,
    classes_covered,
    clean_accuracy,
    conditions,
    median_distance,
    query_rows,
    share,
    within,
)
from evo_attack.settings import EngineSettings

if TYPE_CHECKING:
    from evo_attack.results.attack import Result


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
        fail_under: options.FailUnder = (),
        output: options.OutputOptions = None,
    ) -> ExitCode:
        method = method or method_type()
        family = method.threat.name
        gate = parse_gate(fail_under, [family])
        output = output or options.Output()
        with progress_bar(method_type.name) as progress:
            loaded = options.load(model, model_settings)
            result = ea.attack(
                loaded,
                images,
                labels,
                method,
                target=target,
                criterion=criterion,
                mask=mask,
                starts=starts,
                surrogate=surrogate,
                limit=limit,
                first=first,
                out=output.folder(method_type.name),
                progress=progress,
                **options.given(settings),
                **asdict(engine or EngineSettings()),
            )
        summary = result.summary()
        case = summary | {"model": loaded.name, "family": family}
        verdict = judge(gate, summary, [case]) if gate else None
        added = save_gate(result.folder, verdict)
        if output.json:
            print(json.dumps(summary | added, indent=2))
        else:
            print_result(f"{summary['threat']} against {loaded.name}{conditions(summary)}", result)
        return exit_code(summary, verdict)

    own_options: Any = Annotated[method_type | None, options.flattened(options.METHOD)]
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
    print_closing(summary["notes"], result.folder)
