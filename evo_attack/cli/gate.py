"""`--fail-under` and `--baseline`: what a pipeline asks of a model."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import evo_attack as ea
from evo_attack.cli.terminal import ExitCode, complain, output, plain, print_table
from evo_attack.errors import InputError, listed

Figures = Mapping[str, Any]
Judgement = tuple[str, str]
"""An outcome, and the reason for it."""
_WORST_FIRST = {
    "error": ExitCode.RUN_FAILED,
    "failed": ExitCode.BELOW_GATE,
    "inconclusive": ExitCode.INCONCLUSIVE,
    "passed": ExitCode.DONE,
}


def parse_gate(
    texts: Iterable[object], families: Sequence[str], models: Sequence[str]
) -> dict[str, float]:
    """The least robust accuracies, from such as `0.3`, `linf=0.5` or `linf=0.5@MODEL`.

    A key is a kind of threat, with `@` and a model's place from 1 if it applies to one alone.
    """
    gate: dict[str, float] = {}
    for text in sorted(map(str, texts), key=lambda text: "=" in text.partition("@")[0]):
        least_text, names_model, model = text.partition("@")
        family, _, number = least_text.rpartition("=")
        try:
            least = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            least = -1
        if not 0 <= least <= 1 or family not in ("", *families):
            raise InputError(
                f"fail_under is a share such as 0.3 or 30%, or {families[0]}=0.3 for one of the "
                f"threats that are run; not {text!r}."
            )
        suffix = f"@{_place_of(model, models)}" if names_model else ""
        gate |= {f"{own}{suffix}": least for own in ([family] if family else families)}
    return gate


def _place_of(model: str, models: Sequence[str]) -> int:
    places = [at for at, own in enumerate(models, 1) if model in (own, str(at))]
    if len(places) != 1:
        raise InputError(
            f"After its @, fail_under takes one of the models ({listed(models)}), or its place "
            f"from 1 to {len(models)}; not {model!r}."
        )
    return places[0]


@dataclass(frozen=True)
class Gate:
    """What a run must meet.

    Attributes:
        least: As `parse_gate` gives it.
        baseline: A finished run, than which no model may be clearly worse.
    """

    least: Mapping[str, float]
    baseline: Path | None

    def baseline_record(self, out: Path | None) -> dict[str, Any]:
        """That of its attack, comparison or audit. It raises before any query if there is none."""
        if self.baseline is None:
            return {}
        from evo_attack.api.judging import judged_models
        from evo_attack.storage.folder import RunFolder

        folder = RunFolder(self.baseline)
        if out and RunFolder(out).path.resolve() == folder.path.resolve():
            raise InputError("A run cannot be its own baseline. Give --out another folder.")
        judged_models(self.baseline)
        record = folder.record()
        return RunFolder(folder.file(record["parts"][0])).record() if "parts" in record else record

    def sample(
        self, out: Path | None, limit: int | None, first: int | None, seed: int | None
    ) -> dict[str, Any]:
        """Which images to take: by default the baseline's."""
        if not (record := self.baseline_record(out)):
            return {"limit": limit, "first": first, "seed": seed or 0}
        images = record["images"]
        was = {
            "limit": images["limit"],
            "first": images["first"],
            "seed": record["settings"]["seed"],
        }
        now = was | ({"limit": limit, "first": first} if limit or first else {})
        now["seed"] = was["seed"] if seed is None else seed
        for key in ("limit", "first", *["seed"] * bool(was["limit"])):
            if now[key] != was[key]:
                raise InputError(
                    f"The baseline's {key} was {was[key]}, so with --{key} {now[key]} the two runs "
                    "would be of different images. Leave the option out."
                )
        return now

    def conclude(
        self,
        folder: Path,
        summary: Figures,
        cases: Iterable[Figures],
        as_json: bool,
        show: Callable[[], None],
    ) -> ExitCode:
        """Judge the run, save the outcome with it, and print both.

        Each case has a model, its `place`, a family, a threat and its counts.
        """
        from evo_attack.storage.folder import RunFolder

        added: dict[str, Any] = {}
        judgements = list(self._of_least(cases))
        if self.baseline:
            try:
                changes = ea.before_and_after(self.baseline, folder)
            except InputError as error:
                error.add_note(f"The run itself is saved in {folder}")
                raise
            added["baseline"] = {"run": str(self.baseline), **changes.summary()}
            RunFolder(folder).update(baseline=added["baseline"] | {"curves": changes.curves})
            judgements += _of_changes(changes.rows, changes.untried)
        faulty = summary["errors"] or summary["fault"]
        if self.least or self.baseline:
            if faulty:
                judgements = [("error", "A run with errors or a faulty model never passes.")]
            added["gate"] = {"fail_under": dict(self.least), **_worst_of(judgements)}
            RunFolder(folder).update(gate=added["gate"])
            ea.write_report(folder)
        if as_json:
            print(json.dumps({**summary, "folder": str(folder), **added}, indent=2))
        else:
            show()
            print_changes(added["baseline"]["rows"] if self.baseline else [])
        if "gate" not in added:
            return ExitCode.RUN_FAILED if faulty else ExitCode.DONE
        outcome = added["gate"]["outcome"]
        for own, reason in judgements:
            if own != "passed":
                below = own == "failed" and not self.baseline
                complain("Below --fail-under" if below else "Not passed", reason)
        return _WORST_FIRST[outcome]

    def _of_least(self, cases: Iterable[Figures]) -> Iterator[Judgement]:
        unmet = {key for key in self.least if "@" in key}
        judged = not self.least
        for case in cases:
            own = f"{case['family']}@{case['place']}"
            if (least := self.least.get(own, self.least.get(case["family"]))) is not None:
                unmet, judged = unmet - {own}, True
                yield _judged(case, least)
        if not judged:
            yield "inconclusive", "None of the threats that it names was run."
        elif unmet:
            yield "inconclusive", f"These threats were not run: {listed(sorted(unmet))}."


def _worst_of(judgements: Sequence[Judgement]) -> dict[str, Any]:
    outcome = min((outcome for outcome, _ in judgements), key=list(_WORST_FIRST).index)
    reasons = [reason for own, reason in judgements if own != "passed" or outcome == "passed"]
    return {"outcome": outcome, "reasons": reasons}


def _judged(case: Figures, least: float) -> Judgement:
    subject = f"Under {case['threat']}, {case['model']}"
    if not case["judged"]:
        return "inconclusive", f"{subject} was judged on no image."
    shown, possible = (case["robust"] + n for n in (0, case["inconclusive"]))
    reason = f"{subject} is {shown / case['judged']:.1%} robust, and {least:.1%} is required."
    if shown / case["judged"] >= least:
        return "passed", reason
    if possible / case["judged"] < least:
        return "failed", reason
    return "inconclusive", (
        f"{reason} On {case['inconclusive']:,} of {case['judged']:,} images the search "
        "showed nothing."
    )


def _of_changes(rows: Sequence[Figures], untried: Mapping[str, list[str]]) -> list[Judgement]:
    judgements = [
        ("inconclusive", f"Unlike the baseline, {model} was not attacked under {listed(threats)}.")
        for model, threats in untried.items()
    ]
    for row in rows:
        subject = f"Under {row['threat']}, {row['model']}"
        if row["reading"] == "worse":
            counts = f"{row['after']:,} of {row['images']:,} images, against {row['before']:,}"
            reason = f"{subject} is clearly worse than the baseline: it keeps {counts}."
            judgements.append(("failed", reason))
        elif row["doubt"]:
            reason = f"{subject} cannot be judged against the baseline: {row['doubt']}."
            judgements.append(("inconclusive", reason))
    return judgements or [("passed", "It is nowhere clearly worse than the baseline.")]


def print_changes(rows: Sequence[dict[str, Any]]) -> None:
    from evo_attack.results.before_after import COLUMNS, changes_in_words, rows_by_models

    for title, lines in rows_by_models(rows).items():
        print_table(f"{title}: right and not fooled", lines, COLUMNS)
    for sentence in changes_in_words(rows):
        output.print(plain(sentence), soft_wrap=True)
