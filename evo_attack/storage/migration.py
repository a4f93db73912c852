"""Older run folders, as this release reads them."""

from typing import Any

FORMAT = 2


def completed(record: dict[str, Any]) -> dict[str, Any]:
    """A run that names no mask or criterion had none, and must not pass for one that has."""
    if "settings" in record.get("identity", {}):
        record["identity"]["settings"] = {"mask": None, "criterion": None} | record["identity"][
            "settings"
        ]
    if "summary" in record and record["kind"] in ("attack", "comparison"):
        record["summary"] = {"criterion": None, "mask": None, "reads_classes": True} | record[
            "summary"
        ]
    return record


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A run.json of format 1, with what format 2 has added."""
    record = record | {"format": FORMAT}
    if images := record.get("images"):  # its `limit` took the first so many
        record["images"] = images | {"limit": None, "first": images.get("limit")}
    if summary := record.get("summary"):
        if record["kind"] == "comparison":
            summary = _comparison(summary)
        elif record["kind"] in ("attack", "fooling"):
            summary = {
                "total_queries": summary["queries"] + sum(summary["overhead"].values())
            } | summary
        if record["kind"] == "attack":
            labelled = record["images"].get("labels") != "predicted"
            summary = _verdict(summary, summary["budget"]) | {"labelled": labelled}
        record["summary"] = summary
    return record


def _verdict(figures: dict[str, Any], budget: int) -> dict[str, Any]:
    added = {"budget": budget, "least_budget": budget, "inconclusive": 0, "labelled": True}
    return added | {"judged": figures.get("images"), "classes_covered": None} | figures


def _comparison(summary: dict[str, Any]) -> dict[str, Any]:
    budget = summary["budget"]
    lines = {
        key: [_verdict(line, budget) for line in summary[key]] for key in ("worst_case", "trials")
    }
    return summary | lines | {"least_budget": budget, "notes": [], "total_queries": None}
