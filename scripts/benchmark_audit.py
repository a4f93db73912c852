"""An audit beside a default comparison on the same images, and a top-up beside a run at once.

python scripts/benchmark_audit.py verdict MODEL IMAGES
python scripts/benchmark_audit.py top-up MODEL IMAGES
"""

import zlib
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarking import Plain, print_table
from cyclopts import App
from torch import Tensor

import evo_attack as ea

app = App()


@app.command
def verdict(
    model: str,
    images: str,
    *,
    max_queries: int | None = None,
    seed: int = 0,
    compared: Path | None = None,
) -> None:
    """Robust accuracy at the usual bounds. `compared` is a folder that keeps the comparison."""
    audit = ea.audit(model, images, max_queries=max_queries, seed=seed).summary()
    if compared and (compared / "report.html").exists():
        comparison = ea.load_result(compared).summary()
    else:
        limit = audit["images"]
        comparison = ea.compare(model, images, seed=seed, limit=limit, out=compared).summary()
    runs = {"audit": audit, "compare": comparison}
    rows = [
        [
            name,
            *(f"{case['robust']} (+{case['inconclusive']})" for case in run["worst_case"]),
            f"{run['total_queries']:,}",
            f"{run['seconds']:.0f}",
        ]
        for name, run in runs.items()
    ]
    threats = (case["threat"] for case in audit["worst_case"])
    print(f"Robust (+ inconclusive), of {audit['images']} images")
    print_table(["", *threats, "Queries", "Seconds"], rows)


@app.command
def top_up(
    model: str, images: str, *, limit: int = 50, small: int = 100, large: int = 1000
) -> None:
    """The model is called as a plain function, which notes every image that it receives."""
    loaded = ea.load_model(model)
    network, received = Plain(loaded), Counter[int]()

    def noting(batch: Tensor) -> Tensor:
        received.update(zlib.crc32(image.cpu().contiguous().numpy().data) for image in batch)
        return network(batch).detach()

    def rounded(batch: Tensor) -> Tensor:
        return noting(batch).softmax(1).round(decimals=2)

    cases = [
        ("Linf 2/255", noting, ea.Linf(2 / 255), "scores"),
        ("L2 0.25", noting, ea.L2(0.25), "scores"),
        ("3 pixels", noting, ea.Pixel(3), "scores"),
        ("Linf 2/255, labels", noting, ea.Linf(2 / 255), "label"),
        ("Linf 2/255, two decimals", rounded, ea.Linf(2 / 255), "scores"),
    ]
    rows = []
    for name, function, method, access in cases:
        victim, runs, seen = ea.load_model(function, shape=loaded.shape), [], []
        with TemporaryDirectory() as folder:
            for budget, out in ((small, folder), (large, folder), (large, None)):
                received.clear()
                run = ea.attack(
                    victim, images, method, budget=budget, access=access, limit=limit, out=out
                )
                runs.append(run.summary())
                seen.append(received.copy())
        again = sum(count for image, count in seen[1].items() if image in seen[0])
        probes = runs[1]["overhead"]["checking the model on resuming"]
        totals = (f"{run['total_queries']:,}" for run in runs)
        rows.append([name, *(run["fooled"] for run in runs), *totals, f"{again} ({probes})"])
    fooled = (f"Fooled: {small}", "topped up", "at once")
    print_table(["", *fooled, f"Queries: {small}", "both", "at once", "Sent again (probes)"], rows)


if __name__ == "__main__":
    app()
