"""Large jobs: growth with the number of images, memory, the cost of checkpoints, and workers."""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarking import timed_command
from cyclopts import App
from torch import Tensor

import evo_attack as ea
from evo_attack.data.pictures import save_png
from evo_attack.executors import shared_workers
from evo_attack.settings import EngineSettings
from evo_attack.storage.checkpoints import Checkpoint
from evo_attack.storage.journal import Journal

app = App(help=__doc__)


@app.command
def growth(model: str, images: str, /, *, count: int = 10_000, budget: int = 20) -> None:
    """The pixel command on a tenth of a folder of PNGs, and on all of it."""
    with TemporaryDirectory() as folder:
        for index, image in enumerate(ea.load_images(images, model, first=count)[0]):
            save_png(image, Path(folder) / f"{index}.png")
        small, large = (
            timed_command("pixel", model, folder, "--budget", budget, "--first", first)
            for first in (count // 10, count)
        )
    for name, one, other in (
        ("Seconds", small[0], large[0]),
        ("Seconds in the attack", small[2]["seconds"], large[2]["seconds"]),
        ("Peak GB", small[1], large[1]),
    ):
        print(f"{name}: {one:.2f} and {other:.2f}, ratio {other / one:.2f}")


@app.command
def memory(*arguments: str) -> None:
    """The peak memory of any command, given after `--`."""
    print("{:.1f} s, {:.2f} GB".format(*timed_command(*arguments)))


@app.command
def checkpoints(model: str, images: str, /, *, budget: int = 200, first: int | None = None) -> None:
    """The share of a pixel attack that goes into its journal and checkpoints."""
    spent, depth = 0.0, 0

    def timed(method: Callable) -> Callable:
        def call(*arguments: object) -> object:
            nonlocal spent, depth
            began, depth = time.perf_counter(), depth + 1
            result = method(*arguments)
            depth -= 1
            spent += (depth == 0) * (time.perf_counter() - began)
            return result

        return call

    Checkpoint.save = timed(Checkpoint.save)
    for name in ("count", "record", "replay", "remove"):
        setattr(Journal, name, timed(getattr(Journal, name)))
    with TemporaryDirectory() as out:
        result = ea.attack(model, images, budget=budget, first=first, out=out)
    print(f"Checkpoints took {spent:.2f} of {result.seconds:.1f} s: {spent / result.seconds:.2%}")


def latency_bound(images: Tensor) -> Tensor:
    time.sleep(0.1)
    return images.mean((2, 3)) * 0


@app.command
def workers() -> None:
    """One worker against two, on a model that only waits. Starting them is left out."""
    seconds = []
    for count in (1, 2):
        with shared_workers(EngineSettings(workers=count)) as engine:
            options = {"first": 128, "unit_size": 16, "scheduler": engine.scheduler}
            ea.attack(latency_bound, "demo:cifar10", "predicted", budget=1, **options)
            seconds.append(
                ea.attack(latency_bound, "demo:cifar10", "predicted", budget=25, **options).seconds
            )
    print(
        "One worker: {:.1f} s; two: {:.1f} s; ".format(*seconds)
        + f"ratio {seconds[0] / seconds[1]:.2f}"
    )


if __name__ == "__main__":
    app()
