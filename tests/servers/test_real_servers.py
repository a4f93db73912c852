"""KSERVE_VENV and MLSERVER_VENV name virtual environments that hold the servers."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import SHAPE, random_images, same_results
from tests.servers.onnx_models import export_linear

HERE = Path(__file__).parent


def programs(variable):
    if variable not in os.environ:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{variable} is not set")
    return Path(os.environ[variable]) / "bin"


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def serving(arguments, port, folder):
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(list(map(str, arguments)), cwd=folder, env=environment) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, "the server stopped"
                try:
                    ready = httpx2.get(
                        f"http://127.0.0.1:{port}/v2/models/m/ready", trust_env=False
                    )
                    if ready.status_code == 200:
                        break
                except httpx2.TransportError:
                    pass
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return export_linear(tmp_path_factory.mktemp("served") / "linear.onnx")


@pytest.fixture(scope="module")
def kserve(file):
    (port,) = free_ports(1)
    command = [programs("KSERVE_VENV") / "python", HERE / "run_kserve.py", file, port]
    with serving(command, port, file.parent) as origin:
        yield origin


@pytest.fixture(scope="module")
def mlserver(file):
    command, folder, ports = programs("MLSERVER_VENV") / "mlserver", file.parent, free_ports(3)
    settings = dict(zip(("http_port", "grpc_port", "metrics_port"), ports, strict=True))
    settings |= {"host": "127.0.0.1", "parallel_workers": 0, "debug": False}
    model = {
        "name": "m",
        "implementation": "mlserver_runtime.Onnx",
        "parameters": {"uri": str(file)},
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps(model))
    shutil.copy(HERE / "mlserver_runtime.py", folder)
    with serving([command, "start", folder], ports[0], folder) as origin:
        yield origin


@pytest.mark.parametrize(
    ("server", "path", "options"),
    [
        ("kserve", "/v2/models/m", {}),
        ("kserve", "/v2/models/m/infer", {"protocol": "v2-json"}),
        ("kserve", "/v1/models/m:predict", {"shape": SHAPE}),
        ("mlserver", "/v2/models/m", {"shape": SHAPE}),
    ],
)
def test_the_served_model_gives_the_results_of_the_file(request, file, server, path, options):
    served = ea.load_model(
        request.getfixturevalue(server) + path, in_flight=4, rate=1000, **options
    )
    for method in (ea.Pixel(2), ea.Linf()):
        remote, local = (ea.attack(m, random_images(40), None, method, 40) for m in (served, file))
        assert same_results(remote, local) and remote.success.any() and remote.overhead == {}
    assert torch.equal(*(ea.fool(model, budget=200).images for model in (served, file)))


@pytest.mark.parametrize("server", ["kserve", "mlserver"])
def test_a_wrong_shape_is_explained_and_not_retried(request, server):
    model = ea.load_model(request.getfixturevalue(server) + "/v2/models/m")
    with pytest.raises(ea.ModelError, match=r"answered 500.*\(1, 3, 9, 9\).*layout"):
        ea.attack(ea.load_model(model, shape=(3, 9, 9)), random_images(2, (3, 9, 9)))
