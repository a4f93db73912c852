"""What a reader must know before trusting an audit."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from evo_attack.results.attack import Detail
from evo_attack.results.audit_wording import KINDS
from evo_attack.results.base import Note, notes_of
from evo_attack.results.commands import option_words
from evo_attack.results.findings import about_the_model, clearly_many
from evo_attack.results.least_changes import LeastChanges

MUCH_SMALLER = 0.75
_PUT_RIGHT = {"low_accuracy", "better_setting", "server_resizes"}


def audit_findings(check: Mapping[str, Any], changes: LeastChanges) -> list[Note]:
    found = list(_about_the_set_up(check))
    # Here a cut makes images inconclusive, and the check has already looked for a server's size.
    known = {note.code for note in found} | {"cut_off", "may_resize"}
    known |= {"near_chance"} if "low_accuracy" in known else set()
    results = [trial.result for trial in changes.trials if trial.result]
    found += [
        Note(note if note.code == "one_class" else f"{note[0].upper()}{note[1:]}", note.code)
        for note in about_the_model(results)
        if note.code not in known
    ]
    if any(note.code == "may_resize" for result in results for note in result.notes):
        found.append(Note(
            "If the server resizes images to a size that the check could not find, it is weaker "
            "than it seems here. Give that size as `--shape`.", "may_resize",
        ))  # fmt: skip
    found += _about_gradients(changes)
    if left_out := [family for family in KINDS if family not in changes.ceilings]:
        reasons = (
            t.skipped for t in changes.trials[::-1] if t.skipped and t.threat.name in left_out
        )
        names = ", ".join(KINDS[family].lower() for family in left_out)
        text = f"The verdict leaves out {names}. {next(reasons, 'The queries were too few.')}"
        found.append(Note(text, "threats_left_out"))
    return list(dict.fromkeys(found))


def _about_the_set_up(check: Mapping[str, Any]) -> Iterator[Note]:
    findings, better = notes_of(check, "finding"), check["better"]
    if not better:
        yield from findings
        return
    yield from (note for note in findings if note.code not in _PUT_RIGHT)
    reasons = " ".join(note for note in findings if note.code in _PUT_RIGHT)
    options = shlex.join(option_words(better))
    yield Note(f"{reasons} So the audit ran with `{options}`.", "options_changed")


def _about_gradients(changes: LeastChanges) -> Iterator[Note]:
    with_gradients = [t.result for t in changes.trials if t.result and t.sees == "gradients"]
    if any(result.has_detail(Detail.NO_GRADIENT).any() for result in with_gradients):
        yield Note(
            "The model's gradients are zero on some images, so the verdict on those rests on "
            "queries alone.",
            "no_gradient",
        )
        return
    attacked = changes.attacked
    for result in with_gradients:
        family = result.method.threat.name
        if result in changes.whole_runs and family in ("linf", "l2"):
            own = result.distance_within(result.settings["budget"])
            finders = [changes.trials[at].sees for at in changes.found_by[family].tolist()]
            by_queries = attacked.new_tensor([sees != "gradients" for sees in finders])
            beaten = attacked & by_queries & (changes.distance[family] < MUCH_SMALLER * own)
            if clearly_many(int(beaten.sum()), int(attacked.sum())):
                yield Note(
                    "Queries found much smaller changes than gradients did. That points to masked "
                    "gradients, so tools that use gradients alone will overrate this model.",
                    "masked_gradients",
                )
                return
