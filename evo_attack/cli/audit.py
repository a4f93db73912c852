"""The command that gives one verdict."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, get_args

from cyclopts import Parameter

import evo_attack as ea
from evo_attack.cli import options
from evo_attack.cli.dry_run import print_costs
from evo_attack.cli.gate import Gate, parse_gate
from evo_attack.cli.terminal import (
    ExitCode,
    output,
    plain,
    print_closing,
    print_table,
    progress_bar,
)
from evo_attack.errors import InputError
from evo_attack.methods.suites import Family
from evo_attack.results import audit_wording as wording
from evo_attack.results.formatting import clean_accuracy, percent, query_rows
from evo_attack.settings import EngineSettings

if TYPE_CHECKING:
    from evo_attack.models.model import Model
    from evo_attack.results.audit import Audit
    from evo_attack.tasks.dry_run import Cost

_SEARCH = Parameter(group=options.SEARCH, negative=())


def audit(
    model: options.ModelSpec,
    images: options.ImagesSpec,
    /,
    *,
    minutes: Annotated[float | None, _SEARCH] = None,
    max_queries: Annotated[int | None, _SEARCH] = None,
    surrogate: options.SurrogateSpecs = (),
    no_surrogate: Annotated[bool, _SEARCH] = False,
    seed: Annotated[int | None, _SEARCH] = None,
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
    """Judge how easy a model is to fool. There is no threat or bound to choose.

    Args:
        minutes: About how long it may take.
        max_queries: The most images that it may send. By default 20,000 to a server, and to a
            local model as many as take a few minutes.
        no_surrogate: Use no public model as a guide, as it otherwise does if the model gives no
            gradients. For photos that one is a 22 MB download.
        seed: Fixes the sample of the images, and without `minutes` the result. By default 0.
    """
    if surrogate and no_surrogate:
        raise InputError("Give --surrogate or --no-surrogate, not both.")
    output, engine = output or options.Output(), engine or EngineSettings()
    gate = Gate(parse_gate(fail_under, get_args(Family), [model]), baseline)
    sample = gate.sample(output.out, limit, first, seed)
    if baseline and minutes is None and max_queries is None:
        max_queries = gate.baseline_record(output.out).get("summary", {}).get("allowance")
    with progress_bar("audit") as progress:
        loaded = options.load(model, model_settings)
        if not dry_run:
            result = ea.audit(
                loaded, images, labels, minutes=minutes, max_queries=max_queries,
                surrogate=None if no_surrogate else list(surrogate) or "auto",
                out=output.folder("audit"), progress=progress, **sample, **asdict(engine),
            )  # fmt: skip
    if dry_run:
        return print_costs(
            [_cost(loaded, images, labels, minutes, max_queries, engine)], None, output
        )
    assert result.folder is not None
    summary = result.summary()
    cases = [case | {"place": 1} for case in summary["worst_case"]]
    return gate.conclude(result.folder, summary, cases, output.json, lambda: print_audit(result))


def _cost(
    model: Model,
    images: str,
    labels: Any,
    minutes: float | None,
    max_queries: int | None,
    engine: EngineSettings,
) -> Cost:
    from evo_attack.data.sampling import Selection
    from evo_attack.tasks.audit_effort import Effort
    from evo_attack.tasks.dry_run import cost_of, images_of

    if minutes is not None and max_queries is None:
        raise InputError(
            "What fits into --minutes depends on the model's speed, which only queries would show. "
            "Give --max-queries for a limit that is known beforehand."
        )
    source = images_of(model, images, labels, Selection())
    # The layers' work is known only after a query, so this assumes the least.
    most = Effort(None, max_queries).allowance(
        model, source.shape, source.total, engine.device, work=1
    )
    return cost_of(model, source.shape, engine, most, most, most)


def print_audit(result: Audit) -> None:
    summary = result.summary()
    output.print(plain(wording.headline(summary)), style="bold", soft_wrap=True)
    output.print(plain(wording.explanation(summary)), soft_wrap=True)
    print_table("How small a change fools it", wording.change_rows(summary), wording.CHANGE_COLUMNS)
    print_table("What that costs", wording.attacker_rows(summary), wording.ATTACKER_COLUMNS)
    rows = [row[:-1] for row in wording.bound_rows(summary)]
    print_table("At the usual bounds", rows, wording.BOUND_COLUMNS[:-1])
    rows = [("Clean accuracy", clean_accuracy(summary, summary["images"]))]
    if (fooling := summary["fooling"]) and fooling["median_confidence"] is not None:
        rows.append(("Confidence in meaningless images", percent(fooling["median_confidence"])))
    print_table("In all", [*rows, *query_rows(summary)])
    for step in wording.next_steps(summary):
        output.print(plain(f"Next: {step}"), soft_wrap=True)
    print_closing(summary["findings"] + summary["notes"], result.folder)
