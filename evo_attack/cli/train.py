"""The command for adversarial training."""

import json
from typing import Annotated

from cyclopts import Parameter

import evo_attack as ea
from evo_attack.cli import options
from evo_attack.cli.terminal import print_closing, print_table, progress_bar
from evo_attack.whitebox.training_settings import Training


def train(
    model: options.ModelSpec,
    images: options.ImagesSpec,
    /,
    *,
    method: Annotated[Training | None, options.flattened(options.METHOD)] = None,
    labels: options.Labels = None,
    limit: options.Limit = None,
    first: options.First = None,
    model_settings: options.ModelOptions = None,
    seed: Annotated[int, Parameter(group=options.ENGINE)] = 0,
    device: Annotated[str | None, Parameter(group=options.ENGINE)] = None,
    output: options.OutputOptions = None,
) -> None:
    """Train a copy of a model against attacks or fooling images. Its folder is then a MODEL.

    Args:
        seed: Fixes the result on a given device.
        device: Such as cpu or cuda:1. By default CUDA, where there is one.
    """
    from evo_attack.results.rounds import ROUND_COLUMNS, round_rows, rounds_verdict
    from evo_attack.results.training import EPOCH_COLUMNS, epoch_rows, final_verdict

    output = output or options.Output()
    with progress_bar("train") as progress:
        loaded = options.load(model, model_settings)
        trained = ea.train(
            loaded, images, labels, method, seed,
            limit=limit, first=first, device=device,
            out=output.folder("train"), progress=progress,
        )  # fmt: skip
    if output.json:
        print(json.dumps(trained.summary() | {"folder": str(trained.folder)}, indent=2))
        return
    summary = trained.summary()
    if trained.rounds:
        print_table("Fooling images after each round", round_rows(trained.rounds), ROUND_COLUMNS)
    else:
        title = f"Accuracy on {trained.held_out:,} held-out images, at eps {trained.method.eps:.4g}"
        print_table(title, epoch_rows(trained.history, summary), EPOCH_COLUMNS)
    print(*rounds_verdict(trained.rounds, trained.method), *final_verdict(summary))
    print_closing(trained.notes, trained.folder)
