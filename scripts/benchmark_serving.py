"""Queries per second against model servers on 127.0.0.1. Run it from the project's root.

python -m scripts.benchmark_serving latency
MODEL_SERVERS=... python -m scripts.benchmark_serving kserve MODEL.onnx IMAGES
MODEL_SERVERS=... python -m scripts.benchmark_serving upload
"""

import io
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from cyclopts import App

import evo_attack as ea
from evo_attack.data.pictures import to_picture
from evo_attack.models.layouts import arranged
from evo_attack.testing.toys import random_images
from tests.servers.fake import FakeServer
from tests.servers.onnx_models import export_linear
from tests.servers.test_real_servers import HERE, free_ports, programs, serving

app = App(help=__doc__)


def rate(result: ea.Result) -> float:
    return int(result.queries.sum()) / result.seconds


@app.command
def latency(seconds: float = 0.05) -> None:
    """One request in flight against eight, on a server that takes `seconds` over each."""
    with FakeServer(latency=seconds) as server:
        one, eight = (
            rate(ea.attack(model, random_images(1024), None, ea.Linf(1 / 255), budget=8))
            for model in (ea.load_model(server.url(), in_flight=n, rate=1000) for n in (1, 8))
        )
    print(f"1 in flight: {one:,.0f} a second; 8: {eight:,.0f}; ratio {eight / one:.1f}")


@app.command
def kserve(file: Path, images: str, /) -> None:
    """A default attack, against a client that only posts JSON batches of 64, one after another."""
    (port,) = free_ports(1)
    command = [programs("kserve") / "python", HERE / "run_kserve.py", file.resolve(), port]
    with serving(command, port, Path.cwd()) as origin, httpx2.Client(trust_env=False) as client:
        model = ea.load_model(f"{origin}/v2/models/m")
        pixels, labels = ea.load_images(images, model, first=512)
        ours = rate(ea.attack(model, pixels, labels, budget=20))
        began = time.perf_counter()
        for batch in arranged(pixels / 255, model.layout).split(64) * 3:
            tensor = {"name": "x", "shape": batch.shape, "datatype": "FP32"}
            request = {"inputs": [tensor | {"data": batch.flatten().tolist()}]}
            client.post(f"{origin}/v2/models/m/infer", json=request).raise_for_status().json()
        plain = 3 * len(pixels) / (time.perf_counter() - began)
    print(f"Ours: {ours:,.0f} a second; sequential JSON: {plain:,.0f}; ratio {ours / plain:.1f}")


@app.command
def upload() -> None:
    """An attack through FastAPI, against a client that only posts one ready PNG after another."""
    (port,), images, file = free_ports(1), random_images(64), io.BytesIO()
    to_picture(images[0]).save(file, "PNG")
    with TemporaryDirectory() as folder, httpx2.Client(trust_env=False) as client:
        network = export_linear(Path(folder, "model.onnx"))
        command = [programs("fastapi") / "python", HERE / "run_fastapi.py", network, port]
        with serving(command, port, folder, "/openapi.json") as origin:
            model = ea.load_model(f"{origin}/predict/", rate=10_000)
            ours = rate(ea.attack(model, images, None, ea.Linf(1 / 255), budget=60))
            began = time.perf_counter()
            for _ in range(2000):
                client.post(f"{origin}/predict/", files={"photo": file.getvalue()}).json()
            plain = 2000 / (time.perf_counter() - began)
    print(f"Ours: {ours:,.0f} a second; sequential uploads: {plain:,.0f}; ratio {ours / plain:.1f}")


if __name__ == "__main__":
    app()
