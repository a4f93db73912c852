"""What a command finds out after its run has ended, saved with that run."""

from pathlib import Path
from typing import Any

import evo_attack as ea


def save_gate(run: Path | None, verdict: dict[str, Any] | None) -> dict[str, Any]:
    """Returns what `--json` adds to the summary."""
    from evo_attack.runs.folder import RunFolder

    if run and verdict:
        RunFolder(run).update(gate=verdict)
        ea.write_report(run)
    return {"folder": str(run)} | ({"gate": verdict} if verdict else {})


def save_replay(run: Path, summary: dict[str, Any]) -> None:
    from evo_attack.runs.folder import RunFolder

    folder = RunFolder(run)
    record = folder.record()
    folder.update(replays=[*record.get("replays", []), summary])
    if "summary" in record:
        ea.write_report(run)
