"""The commands that compare methods, and that write a report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, Token, convert

import evo_attack as ea
from evo_attack.cli import options
from evo_attack.cli.dry_run import print_attacks_cost
from evo_attack.cli.gate import Gate, parse_gate, print_changes
from evo_attack.cli.terminal import ExitCode, print_closing, print_table, progress_bar
from evo_attack.errors import InputError
from evo_attack.methods.suites import Family, Threats
from evo_attack.results.formatting import (
    classes_covered,
    conditions,
    fooled_by_each,
    query_rows,
    share,
    within,
)
from evo_attack.settings import AttackSettings, EngineSettings, read_toml
from evo_attack.threats import Amount

if TYPE_CHECKING:
    from evo_attack.results.comparison import Comparison


def _split_at_commas(hint: Any, tokens: Sequence[Token]) -> Any:
    return convert(hint, [part.strip() for token in tokens for part in token.value.split(",")])


_SEVERAL = Parameter(
    converter=_split_at_commas, show_default=lambda usual: ",".join(map(str, usual))
)


@dataclass(frozen=True)
class _TypedThreats(Threats, options.Remembering):
    threats: Annotated[tuple[Family, ...], _SEVERAL] = Threats.threats
    pixels: Annotated[tuple[int, ...], _SEVERAL] = Threats.pixels
    linf: Annotated[tuple[Amount, ...], _SEVERAL] = Threats.linf
    l2: Annotated[tuple[Amount, ...], _SEVERAL] = Threats.l2


def compare(
    *models_and_images: Annotated[str, Parameter(name="MODEL... IMAGES", required=True)],
    threats: Annotated[_TypedThreats | None, options.flattened(options.METHOD)] = None,
    config: Annotated[Path | None, Parameter(group=options.METHOD)] = None,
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
    baseline: options.Baseline = None,
    dry_run: options.DryRun = False,
    output: options.OutputOptions = None,
) -> ExitCode:
    """Run each threat with gradients, with scores and with labels alone, on the same images.

    Args:
        models_and_images: One or more models, and then the images.
        config: A TOML file of the Method and Search options and fail_under. Options override it.
    """
    if len(models_and_images) < 2:
        raise InputError("compare takes one or more models, and then the images.")
    *specs, images = models_and_images
    known = [field.name for kind in (Threats, AttackSettings) for field in fields(kind)]
    known += ["target", "criterion", "mask", "surrogate", "fail_under"]
    chosen = read_toml(config, known) if config else {}
    chosen |= options.given(threats) | options.given(settings)
    if config and isinstance(chosen.get("mask"), str) and (config.parent / chosen["mask"]).exists():
        chosen["mask"] = config.parent / chosen["mask"]
    if config and "surrogate" in chosen:
        from evo_attack.models.loading import spec_beside  # which imports torch

        named = chosen["surrogate"]
        named = named if isinstance(named, list) else [named]
        chosen["surrogate"] = [spec_beside(config, str(spec)) for spec in named]
    typed = {"target": target, "criterion": criterion, "mask": mask, "surrogate": surrogate}
    chosen |= {name: value for name, value in typed.items() if value}
    suite = Threats(**{f.name: chosen.pop(f.name) for f in fields(Threats) if f.name in chosen})
    least = parse_gate(_as_texts(chosen.pop("fail_under", [])), suite.threats, specs)
    gate = Gate(least | parse_gate(fail_under, suite.threats, specs), baseline)
    output, engine = output or options.Output(), engine or EngineSettings()
    chosen |= {"starts": starts} | gate.sample(output.out, limit, first, chosen.get("seed"))
    with progress_bar("compare") as progress:
        loaded = [options.load(spec, model_settings) for spec in specs]
        if not dry_run:
            comparison = ea.compare(
                loaded, images, labels, suite, out=output.folder("compare"), progress=progress,
                **chosen, **asdict(engine),
            )  # fmt: skip
    if dry_run:
        budget = AttackSettings(chosen.get("budget", AttackSettings.budget)).budget
        planned = suite.suite(budget)
        planned = planned.with_surrogate() if chosen.get("surrogate") else planned
        return print_attacks_cost(
            loaded, images, labels, planned.searches(budget), chosen, engine, output
        )
    assert comparison.folder is not None
    summary = comparison.summary()
    models = list(dict.fromkeys(trial["model"] for trial in summary["trials"]))
    cases = [case | {"place": models.index(case["model"]) + 1} for case in summary["worst_case"]]
    show = partial(print_comparison, comparison)
    return gate.conclude(comparison.folder, summary, cases, output.json, show)


def _as_texts(setting: Any) -> list[object]:
    if isinstance(setting, dict):
        return [f"{family}={least}" for family, least in setting.items()]
    return setting if isinstance(setting, list) else [setting]


def print_comparison(comparison: Comparison) -> None:
    from evo_attack.results.before_after import first_to_others

    summary = comparison.summary()
    for model in dict.fromkeys(case["model"] for case in summary["worst_case"]):
        cases = [case for case in summary["worst_case"] if case["model"] == model]
        counts = [fooled_by_each(case, bool(summary["surrogates"])) for case in cases]
        rows = [
            [case["threat"], *fooled.values(), share(case["robust"], case["judged"])]
            for case, fooled in zip(cases, counts, strict=True)
        ]
        for row, case in zip(rows, cases, strict=True):
            row[-1] += f", and {case['inconclusive']:,} inconclusive" * bool(case["inconclusive"])
        covered = f" from {classes_covered(cases[0])}" if summary["reads_classes"] else ""
        title = f"{model}: fooled, of {cases[0]['attacked']:,} images{covered}, {within(summary)}"
        if summary["last_budget"]:
            title += f" (the last search: {summary['last_budget']:,})"
        print_table(title + conditions(summary), rows, ("Threat", *counts[0], "Robust to all"))
    if changes := first_to_others(comparison.trials):
        print_changes(changes.rows)
    print_table("Cost", query_rows(summary))
    print_closing(summary["findings"] + summary["notes"], comparison.folder)


def report(run: Path, /) -> None:
    """Write a run folder's report.html again.

    Args:
        run: The folder of a finished run.
    """
    print_closing([], ea.write_report(run))
