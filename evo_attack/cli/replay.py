"""The command that tries a run's images on another model."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import evo_attack as ea
from evo_attack.cli import options
from evo_attack.cli.terminal import ExitCode, complain, print_table, progress_bar
from evo_attack.results.formatting import also_fool, share
from evo_attack.settings import LocalEngineSettings


def replay(
    run: Path,
    model: options.ModelSpec,
    /,
    *,
    jpeg: int | None = None,
    as_json: options.Json = False,
    model_settings: options.ModelOptions = None,
    engine: options.LocalEngineOptions = None,
) -> ExitCode:
    """Try a run's saved images on another model, and count how many still work.

    Args:
        run: The folder of an attack or a fooling run.
        jpeg: First compress each image as a JPEG of this quality, from 1 to 100.
    """
    with progress_bar("replay"):
        loaded = options.load(model, model_settings)
        summary = ea.replay(
            run, loaded, jpeg=jpeg, **asdict(engine or LocalEngineSettings())
        ).summary()
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_table(f"The images of {run}", replay_rows(summary))
    try:
        save_replay(run, summary)
    except OSError as error:  # an archived run may be read-only, and can still be replayed
        complain("Warning", f"This outcome could not be saved in {run}: {error}")
    return ExitCode.RUN_FAILED if summary["errors"] else ExitCode.DONE


def replay_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [(f"Images that {also_fool(summary)}", share(summary["fooled"], summary["eligible"]))]
    if left_out := summary["images"] - summary["eligible"]:
        rows.append(("Left out: it is wrong on the original", f"{left_out:,}"))
    if summary["errors"]:
        rows.append(("NaN or infinite scores", f"{summary['errors']:,}"))
    return [*rows, (f"Queries to {summary['model']}", f"{summary['queries']:,}")]


def save_replay(run: Path, summary: dict[str, Any]) -> None:
    from evo_attack.storage.folder import RunFolder

    folder = RunFolder(run)
    record = folder.record()
    folder.update(replays=[*record.get("replays", []), summary])
    if "summary" in record:
        ea.write_report(run)
