"""Success against queries, and speed, for a query-only method beside its peers.

python scripts/benchmark_queries.py pixel MODEL IMAGES --pixels 3 --budget 1000 --peer-images 20
"""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from benchmarking import BareRate, Plain, print_table
from cyclopts import App, Parameter
from peers import PEERS, run_batched_square, run_peer
from torch import Tensor

import evo_attack as ea
from evo_attack.methods import METHODS
from evo_attack.methods.base import Method
from evo_attack.settings import Access

MARKS = (50, 100, 200, 250, 400, 500, 1000, 2000, 5000, 10_000, 20_000)


def command_for(method_type: type[Method]) -> Callable[..., None]:
    def benchmark(
        model: str,
        images: str,
        /,
        *,
        method: Method | None = None,
        budget: int = 1000,
        first: int | None = None,
        seed: int = 0,
        confidence: float | None = None,
        access: Access = "scores",
        unit_size: int | None = None,
        compile: bool = False,
        peer_images: int = 0,
        published: Path | None = None,
        column: str | None = None,
        reachable: bool = False,
        targeted: bool = False,
    ) -> None:
        """Run the method on the images that the model gets right.

        Args:
            peer_images: Also run the installed peers, on the first so many correct images.
            published: A table with a row per correct image, in order.
            column: Its column of the queries that a peer needed; empty where it failed.
            reachable: Keep only the images with an entry in its column `one_pixel_targets`.
            targeted: With `reachable`, one search for each class in that column.
        """
        method = method or method_type()
        loaded = ea.load_model(model)
        pixels, labels = ea.load_images(images, loaded, first=first)
        clean = ea.attack(loaded, pixels, labels, budget=1)
        pixels, labels = pixels[clean.correct], clean.labels[clean.correct]
        table = list(csv.DictReader(published.open()))[: len(labels)] if published else []
        targets = None
        if reachable:
            pairs = [
                (place, int(target))
                for place, row in enumerate(table)
                for target in row["one_pixel_targets"].split()[: None if targeted else 1]
            ]
            places, reached = map(list, zip(*pairs, strict=True))
            pixels, labels, table = pixels[places], labels[places], [table[at] for at in places]
            targets = reached if targeted else None

        bare = BareRate(loaded, pixels.shape[1:])
        marks = [mark for mark in MARKS if mark < budget] + [budget]
        rows = []

        def add(name: str, fooled_at: Tensor, queries: int = 0, seconds: float = 0) -> None:
            success = [f"{(fooled_at <= mark).float().mean():.1%}" for mark in marks]
            rate = queries / seconds if seconds else 0
            speed = [f"{seconds:.1f}", f"{rate:,.0f}", f"{rate / bare.rate:.0%}"] if rate else []
            rows.append([name, len(fooled_at), *success, *speed])

        def run_ours(count: int) -> ea.Result:
            paused = bare.seconds
            result = ea.attack(
                loaded, pixels[:count], labels[:count], method, budget, seed,
                target=targets and targets[:count], confidence=confidence, access=access,
                unit_size=unit_size, compile=compile, progress=bare,
            )  # fmt: skip
            fooled_at = result.first_success.float().where(result.success, torch.inf)
            add(
                "ours", fooled_at, int(result.queries.sum()), result.seconds - bare.seconds + paused
            )
            return result

        result = run_ours(len(labels))
        if column:
            add(column, torch.tensor([float(row[column] or "inf") for row in table]))
        if 0 < peer_images < len(labels):
            run_ours(peer_images)
        plain, for_peers = Plain(loaded), (pixels[:peer_images], labels[:peer_images])
        for name, peer in PEERS.get(method.name, {}).items() if peer_images else ():
            np.random.seed(seed)
            torch.manual_seed(seed)
            try:
                run_peer(peer, plain, method, pixels[:1], labels[:1], budget=1)  # its imports
            except ModuleNotFoundError:
                print(f"{name} is not installed.")
                continue
            add(name, *run_peer(peer, plain, method, *for_peers, budget))

        if peer_images and method.name in ("linf", "l2"):
            _, queries, seconds = run_batched_square(plain, method, *for_peers, budget, seconds=10)
            rate = queries / seconds
            print(f"torchattacks Square, on all of those images at once: {rate:,.0f} a second")
        print(f"{method} on {model}, {plain.device}; the bare model does {bare.rate:,.0f} a second")
        print_table(["Attack", "Searches", *marks, "Seconds", "Per second", "Of bare"], rows)
        if result.success.any():
            reached = result.confidence[result.success]
            print(f"Confidence of the successes: mean {reached.mean():.1%}", end="")
            print(f"; {(reached >= confidence).sum()} reach {confidence}" if confidence else "")

    benchmark.__annotations__["method"] = Annotated[method_type | None, Parameter(name="*")]
    return benchmark


if __name__ == "__main__":
    app = App(help=__doc__)
    for kind in METHODS:
        if kind is not ea.UniversalPatch:
            app.command(command_for(kind), name=kind.name)
    app()
