"""Older run folders, as this release reads them."""

from typing import Any

from evo_attack.fooling.encodings import ENCODINGS

FORMAT = 2
_ADDED_TO_METHODS = {
    name: {"shrink": False} for name in ("linf", "l2", "patch", "apgd", "sparse-pgd")
}
"""For each method, the settings that it has gained, with the values that older runs had."""
_ADDED_TO_ENCODINGS: dict[str, dict[str, Any]] = {
    "direct": {"tiles": 1, "grid": 0},
    "cppn": {"tiles": 1, "mutation": "paper"},
}


def completed(record: dict[str, Any]) -> dict[str, Any]:
    """A run that does not name a setting had its old value, and must not pass for any other."""
    identity, summary = record.get("identity", {}), record.get("summary")
    _fill(identity.get("settings"), mask=None, criterion=None, starts=None)
    _fill(identity.get("settings"), surrogate=[], surrogate_passes=None)
    _fill(identity.get("settings"), top_ups=0)
    if record.get("kind") == "comparison" and identity and "images" in record:
        _fill(identity, images={"count": record["images"]["count"]})
    _fill(identity.get("comparison"), last_budget=0, with_surrogate=[])
    listed = [method for method, _ in identity.get("comparison", {}).get("methods", [])]
    for method in (identity.get("method", {}), *listed):
        _fill(method, **_ADDED_TO_METHODS.get(method.get("name"), {}))
    if summary and record["kind"] in ("attack", "comparison"):
        _fill(summary, criterion=None, mask=None, reads_classes=True)
        _fill(summary, surrogates=[], surrogate_passes=0, surrogate_seconds=0)
    if summary and record["kind"] == "attack":
        _fill(summary, median_distance=None, distance_by_queries=None)
    if summary and record["kind"] == "comparison":
        _fill(summary, last_budget=None)
        for case in summary["worst_case"]:
            _fill(case, fooled_last=None, fooled_with_surrogate=None)
        for trial in summary["trials"]:
            _fill(trial, last_search=False)
    if record.get("kind") == "training":
        _fill(summary, before=None, final=None, rounds=[])
    if record.get("kind") == "fooling":
        _complete_fooling(record, identity)
    return record


def _complete_fooling(record: dict[str, Any], identity: dict[str, Any]) -> None:
    """The result names what was run. The identity lets the call that began the run go on."""
    for settings in (record.get("settings"), identity.get("settings")):
        _fill(settings, access="scores")
    ran = record.get("encoding", {})
    _fill(ran, **_ADDED_TO_ENCODINGS.get(ran.get("name"), {}))
    begun = identity.get("encoding", {})
    if begun.get("name") in _ADDED_TO_ENCODINGS and "tiles" not in begun:
        kind: Any = ENCODINGS[begun["name"]]
        now = (kind.paper() if begun["parents"] == "uniform" else kind()).describe()
        if begun.get("max_hidden") == 40:  # the default, which now follows from the size
            del begun["max_hidden"]
        _fill(begun, **now)


def _fill(part: dict[str, Any] | None, **old_values: Any) -> None:
    if part is not None:
        part.update(old_values | part)


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A run.json of format 1, with what format 2 has added."""
    record = record | {"format": FORMAT}
    asked = record.get("identity", {}).get("model", {})
    if "://" in asked.get("name", "") and asked.get("outputs") == "probabilities":
        del asked["outputs"]  # it took that for granted of any server that is sent PNGs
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
