"""The main figure of each kind of result."""

from typing import Any

from evo_attack.fooling_results import Fooled
from evo_attack.report import plots
from evo_attack.results import Result
from evo_attack.runs.trained import Trained


def plot_of(result: Any) -> plots.Plot:
    if isinstance(result, Fooled):
        return plots.confidence_against_generations(result.history)
    if isinstance(result, Trained):
        return plots.accuracy_against_epochs(result.history, result.best_epoch)
    summary = result.summary()
    if not isinstance(result, Result):
        return plots.success_against_bound(summary["worst_case"])
    if summary.get("success_by_area"):
        return plots.success_against_area(summary["success_by_area"])
    costs = result.first_success[result.success].tolist()
    curve = plots.Curve(costs, summary["attacked"], *result.budgets_reached)
    return plots.success_against_queries({summary["threat"]: curve})
