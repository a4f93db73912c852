"""`--dry-run`: what a command could cost."""

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from evo_attack.cli.options import Output
from evo_attack.cli.terminal import ExitCode, output, plain, print_table
from evo_attack.methods.base import Method
from evo_attack.settings import AttackSettings, EngineSettings

if TYPE_CHECKING:
    from evo_attack.models.model import Model
    from evo_attack.tasks.dry_run import Cost


def print_attacks_cost(
    models: Sequence[Model],
    images: str,
    labels: Any,
    searches: Sequence[tuple[Method, int]],
    chosen: dict[str, Any],
    engine: EngineSettings,
    shown: Output,
    runs: int = 1,
) -> ExitCode:
    """`chosen` are the options that would go to `attack` or `compare`."""
    from evo_attack.data.sampling import Selection
    from evo_attack.tasks.dry_run import attacks_cost, images_of

    names = {field.name for field in fields(AttackSettings)}
    settings = AttackSettings(**{name: chosen[name] for name in names & chosen.keys()})
    selection = Selection(chosen["limit"], chosen["first"], settings.seed)
    costs = [
        attacks_cost(
            model, images_of(model, images, labels, selection), searches, settings, engine,
            chosen.get("target"), chosen.get("starts"),
        )
        for model in models
    ]  # fmt: skip
    return print_costs(costs, settings.max_queries, shown, runs)


def print_costs(costs: Sequence[Cost], cap: int | None, chosen: Output, runs: int = 1) -> ExitCode:
    """`costs` are those of one run on each model. They share the `cap`."""
    from evo_attack.tasks.dry_run import already_sent

    totals = {key: runs * sum(cost[key] for cost in costs) for key in ("queries", "requests")}
    summary: dict[str, Any] = {key: min(total, cap or total) for key, total in totals.items()}
    summary |= {"already_sent": already_sent(chosen.out), "dry_run": True}
    if chosen.json:
        print(json.dumps(summary, indent=2))
        return ExitCode.DONE
    rows = [(f"{key.title()} at most", f"{summary[key]:,}") for key in totals]
    if summary["already_sent"]:
        rows.append((f"Queries that {chosen.out} has paid for", f"{summary['already_sent']:,}"))
    print_table(f"A dry run on {', '.join(cost['model'] for cost in costs)}", rows)
    output.print(
        plain(
            "No image was sent. Most runs take far less, since a search ends once it succeeds. "
            "Retries, and answers that vary, can add requests; `--max-queries` caps everything."
        ),
        soft_wrap=True,
    )
    return ExitCode.DONE
