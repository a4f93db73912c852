"""Any finished run folder as one HTML page that needs nothing else."""

from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from evo_attack.errors import InputError, described
from evo_attack.report.attack_chapter import attack_chapter, attack_seeds_chapter
from evo_attack.report.audit_chapter import audit_chapter
from evo_attack.report.changes import before_and_after_sections
from evo_attack.report.comparison_chapter import comparison_chapter
from evo_attack.report.fooling_chapter import fooling_chapter, seeds_chapter
from evo_attack.report.parts import Chapter
from evo_attack.report.training_chapter import training_chapter
from evo_attack.results.before_after import changes_in_words
from evo_attack.results.formatting import also_fool, share
from evo_attack.storage.folder import RunFolder

_CHAPTERS = {
    "attack": attack_chapter,
    "audit": audit_chapter,
    "comparison": comparison_chapter,
    "fooling": fooling_chapter,
    "training": training_chapter,
}


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("evo_attack", "report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html")


def write_report(folder: RunFolder) -> Path:
    record, path = folder.record(), folder.file("report.html")
    try:
        page = _template().render(
            chapters=_chapters(folder), record=record, next_number=count().__next__
        )
        path.write_text(page, encoding="utf-8", errors="replace")
    except InputError:
        raise
    except (OSError, KeyError, ValueError) as error:
        raise InputError(
            f"Cannot write the report of {folder.path} ({described(error)})"
        ) from error
    return path


def _chapters(folder: RunFolder) -> list[Chapter]:
    record = folder.finished_record()
    if record.get("kind") == "seeds":
        runs = [RunFolder(folder.file(part)) for part in record["parts"]]
        are_attacks = runs[0].finished_record()["kind"] == "attack"
        chapter = attack_seeds_chapter(runs) if are_attacks else seeds_chapter(folder, runs)
        replays = [sentence for run in runs for sentence in _replays(run.record())]
        return [_with_outcomes(chapter, record, list(dict.fromkeys(replays)))]
    if "parts" in record:
        return [
            chapter
            for part in record["parts"]
            for chapter in _chapters(RunFolder(folder.file(part)))
        ]
    chapter = _CHAPTERS[record["kind"]](folder)
    if record.get("needs_python"):
        chapter = replace(chapter, commands=())
    return [_with_outcomes(chapter, record, _replays(record))]


def _with_outcomes(chapter: Chapter, record: dict[str, Any], replays: list[str]) -> Chapter:
    """What was learned about a run after it had finished."""
    verdict, sections = [*chapter.verdict, *replays], chapter.sections
    if baseline := record.get("baseline"):
        verdict += changes_in_words(baseline["rows"])
        sections = [*before_and_after_sections(baseline["rows"], baseline["curves"]), *sections]
    return replace(chapter, verdict=verdict, sections=sections, gate=record.get("gate"))


def _replays(record: dict[str, Any]) -> list[str]:
    sentences = (
        f"{share(replay['fooled'], replay['eligible'])} of these images {also_fool(replay)}."
        for replay in record.get("replays", [])
    )
    return list(dict.fromkeys(sentences))
