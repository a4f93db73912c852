"""The command that tries a model out."""

import json
from dataclasses import asdict

import evo_attack as ea
from evo_attack.cli import options
from evo_attack.cli.terminal import ExitCode, output, plain, print_table, progress_bar
from evo_attack.data.image_format import shape_text
from evo_attack.results.formatting import share
from evo_attack.settings import LocalEngineSettings


def check(
    model: options.ModelSpec,
    images: options.ImagesSpec | None = None,
    /,
    *,
    labels: options.Labels = None,
    model_settings: options.ModelOptions = None,
    engine: options.LocalEngineOptions = None,
    as_json: options.Json = False,
) -> ExitCode:
    """Spend a few queries to see whether a model is set up right."""
    with progress_bar("check"):
        loaded = options.load(model, model_settings)
        found = ea.check(loaded, images, labels, **asdict(engine or LocalEngineSettings()))
    if as_json:
        print(json.dumps(found.summary(), indent=2))
    else:
        rows = [
            ("Input", f"{shape_text(found.shape)}, sent as {found.layout}"),
            ("Output", found.outputs),
            ("Classes", f"{found.classes:,}"),
            (
                "Clean accuracy",
                "no labels" if found.correct is None else share(found.correct, found.images),
            ),
            ("Answers repeat", "yes" if found.repeats else "no"),
            ("Queries a second", f"{found.queries_per_second:,.0f}"),
            ("Queries spent", f"{found.queries:,}"),
        ]
        print_table(found.model, rows)
        if found.tried:
            tried = sorted(found.tried.items(), key=lambda pair: -pair[1])
            print_table("Settings tried", [(text, share(n, found.images)) for text, n in tried])
        lines = [f"Request: {found.request}", f"Reply: {found.reply}"] if found.request else []
        lines += [*found.notes, "\n".join(found.findings) or "Nothing seems wrong."]
        if found.better or not found.findings:
            lines.append(f"To attack it: {found.command}")
        output.print(plain("\n".join(lines)), soft_wrap=True)
    return ExitCode.RUN_FAILED if found.findings else ExitCode.DONE
