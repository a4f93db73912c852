"""`--fail-under`: a least robust accuracy, for pipelines."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evo_attack.cli.terminal import ExitCode, complain
from evo_attack.errors import InputError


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


def exit_code(
    errors: int, gate: Mapping[str, float], cases: Iterable[Mapping[str, Any]]
) -> ExitCode:
    """A run with errors never passes. Each case has a model, family, threat and robust accuracy."""
    failures = [case for case in cases if case["robust_accuracy"] < gate.get(case["family"], 0)]
    for case in failures:
        complain(
            "Below --fail-under",
            f"{case['model']} keeps {case['robust_accuracy']:.1%} under {case['threat']}, "
            f"and {gate[case['family']]:.1%} is required.",
        )
    return ExitCode.RUN_FAILED if errors else ExitCode.BELOW_GATE if failures else ExitCode.DONE
