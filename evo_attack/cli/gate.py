"""`--fail-under`: a least robust accuracy, for pipelines."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import evo_attack as ea
from evo_attack.cli.terminal import ExitCode, complain
from evo_attack.errors import InputError

Figures = Mapping[str, Any]
_WORST_FIRST = {
    "error": ExitCode.RUN_FAILED,
    "failed": ExitCode.BELOW_GATE,
    "inconclusive": ExitCode.INCONCLUSIVE,
    "passed": ExitCode.DONE,
}


def parse_gate(texts: Iterable[object], families: Sequence[str]) -> dict[str, float]:
    """The least robust accuracy for each kind of threat, from such as `0.3` or `linf=0.5`."""
    gate: dict[str, float] = {}
    for text in sorted(map(str, texts), key=lambda text: "=" in text):
        family, _, number = text.rpartition("=")
        try:
            least = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            least = -1
        if not 0 <= least <= 1 or family not in ("", *families):
            raise InputError(
                f"fail_under is a share such as 0.3 or 30%, or {families[0]}=0.3 for one of the "
                f"threats that are run; not {text!r}."
            )
        gate |= dict.fromkeys([family] if family else families, least)
    return gate


def judge(gate: Mapping[str, float], summary: Figures, cases: Iterable[Figures]) -> dict[str, Any]:
    """The gate's outcome, and why. Each case has a model, a family, a threat and its counts."""
    verdicts = [_judged(case, gate[case["family"]]) for case in cases if case["family"] in gate]
    if summary["errors"] or summary["fault"]:
        verdicts = [("error", "A run with errors or a faulty model never passes.")]
    verdicts = verdicts or [("inconclusive", "None of the threats that it names was run.")]
    outcome = min((outcome for outcome, _ in verdicts), key=list(_WORST_FIRST).index)
    reasons = [reason for own, reason in verdicts if own != "passed" or outcome == "passed"]
    return {"fail_under": dict(gate), "outcome": outcome, "reasons": reasons}


def _judged(case: Figures, least: float) -> tuple[str, str]:
    subject = f"Under {case['threat']}, {case['model']}"
    if not case["judged"]:
        return "inconclusive", f"{subject} was judged on no image."
    shown, possible = (case["robust"] + n for n in (0, case["inconclusive"]))
    reason = f"{subject} keeps {shown / case['judged']:.1%}, and {least:.1%} is required."
    if shown / case["judged"] >= least:
        return "passed", reason
    if possible / case["judged"] < least:
        return "failed", reason
    return "inconclusive", (
        f"{reason} On {case['inconclusive']:,} of {case['judged']:,} images the search "
        "showed nothing."
    )


def exit_code(summary: Figures, verdict: Figures | None) -> ExitCode:
    """It also says why a gate was not passed."""
    if verdict is None:
        return ExitCode.RUN_FAILED if summary["errors"] or summary["fault"] else ExitCode.DONE
    for reason in verdict["reasons"] if verdict["outcome"] != "passed" else ():
        complain("Below --fail-under" if verdict["outcome"] == "failed" else "Not passed", reason)
    return _WORST_FIRST[verdict["outcome"]]


def save_gate(run: Path | None, verdict: dict[str, Any] | None) -> dict[str, Any]:
    """Returns what `--json` adds to the summary."""
    from evo_attack.storage.folder import RunFolder

    if run and verdict:
        RunFolder(run).update(gate=verdict)
        ea.write_report(run)
    return {"folder": str(run)} | ({"gate": verdict} if verdict else {})
