"""MODEL_SERVERS names the folder in which .ci/install-servers has put the servers."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import SHAPE, Linear, random_images, same_results
from tests.servers.onnx_models import export_linear

HERE = Path(__file__).parent


def programs(server):
    if "MODEL_SERVERS" not in os.environ:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("MODEL_SERVERS is not set")
    return Path(os.environ["MODEL_SERVERS"]).absolute() / server / "bin"


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def serving(arguments, port, folder, ready="/v2/models/m/ready", **variables):
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | variables
    words, origin = list(map(str, arguments)), f"http://127.0.0.1:{port}"
    # In a group of its own, since some servers start further processes.
    with subprocess.Popen(words, cwd=folder, env=environment, process_group=0) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, "the server stopped"
                with suppress(httpx2.TransportError):
                    if httpx2.get(origin + ready, trust_env=False).status_code == 200:
                        break
                time.sleep(0.2)
            yield origin
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return export_linear(tmp_path_factory.mktemp("served") / "model.onnx")


@pytest.fixture(scope="module")
def kserve(file):
    (port,) = free_ports(1)
    command = [programs("kserve") / "python", HERE / "run_kserve.py", file, port]
    with serving(command, port, file.parent) as origin:
        yield origin


@pytest.fixture(scope="module")
def mlserver(file):
    command, folder, ports = programs("mlserver") / "mlserver", file.parent, free_ports(3)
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


PIXELS, LOGITS = "FP32 3,8,8", {"y": "FP32 4"}
TRITON_MODELS = {
    "m": (8, {"x": PIXELS, "temperature": "FP32 1 optional"}, LOGITS),
    "single": (0, {"x": PIXELS}, LOGITS),
    "files": (8, {"x": "STRING 1"}, {"label": "STRING 1", "confidence": "FP32 1"}),
    "bytes": (1, {"x": "UINT8 -1"}, {"class_id": "UINT32 1", "confidence": "FP32 1"}),
    "small": (8, {"x": PIXELS}, {"prediction": "INT8 1", "confidence": "FP32 1"}),
}


def triton_config(most, inputs, outputs):
    lines = ['backend: "python"', f"max_batch_size: {most}", "instance_group { kind: KIND_CPU }"]
    for part, tensors in (("input", inputs), ("output", outputs)):
        for name, text in tensors.items():
            kind, sizes, *optional = text.split()
            more = "optional: true" * len(optional)
            lines.append(
                f'{part} {{ name: "{name}" data_type: TYPE_{kind} dims: [{sizes}] {more} }}'
            )
    return "\n".join(lines)


@pytest.fixture(scope="module")
def both_tritons(file):
    """Its origins for HTTP and for gRPC."""
    (packages,) = programs("triton").parent.glob("lib/*/site-packages")
    home, (port, grpc_port) = packages / "pytriton" / "tritonserver", free_ports(2)
    for name, config in TRITON_MODELS.items():
        (folder := file.parent / "models" / name / "1").mkdir(parents=True)
        (folder.parent / "config.pbtxt").write_text(triton_config(*config))
        shutil.copy(HERE / "triton_model.py", folder / "model.py")
    backend = shutil.copytree(home / "backends" / "python", file.parent / "backends" / "python")
    python = packages.parent.name.removeprefix("python")
    shutil.copy(home / "python_backend_stubs" / python / "triton_python_backend_stub", backend)
    command = [
        home / "bin" / "tritonserver", "--model-repository=models", "--backend-directory=backends",
        "--http-address=127.0.0.1", f"--http-port={port}", "--allow-metrics=false",
        "--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}", "--exit-timeout-secs=2",
        "--backend-config=python,shm-default-byte-size=1048576",
    ]  # fmt: skip
    libraries = f"{packages / 'nvidia_pytriton.libs'}:{programs('python').parent / 'lib'}"
    # Its embedded Python takes its packages from the first python3 on the path.
    variables = {"LD_LIBRARY_PATH": libraries, "PATH": f"{programs('triton')}:{os.environ['PATH']}"}
    with serving(command, port, file.parent, "/v2/health/ready", **variables) as origin:
        yield origin, f"grpc://127.0.0.1:{grpc_port}"


@pytest.fixture
def triton(both_tritons):
    return both_tritons[0]


@pytest.fixture
def triton_grpc(both_tritons):
    return both_tritons[1]


@pytest.fixture(scope="module")
def mlserver_grpc(mlserver, file):
    return "grpc://127.0.0.1:{grpc_port}".format(
        **json.loads((file.parent / "settings.json").read_text())
    )


@pytest.fixture(scope="module")
def mlflow(file):
    tools, (port,) = programs("mlflow"), free_ports(1)
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "PATH": f"{tools}:{os.environ['PATH']}"}
    saving = [tools / "python", HERE / "mlflow_model.py", file, "saved"]
    subprocess.run(saving, cwd=file.parent, env=os.environ | variables, check=True)
    command = [tools / "mlflow", "models", "serve", "-m", "saved", "--env-manager", "local"]
    with serving(
        [*command, "-h", "127.0.0.1", "-p", port], port, file.parent, "/ping", **variables
    ) as origin:
        yield origin


@pytest.fixture(scope="module")
def fastapi(file):
    (port,) = free_ports(1)
    command = [programs("fastapi") / "python", HERE / "run_fastapi.py", file, port]
    with serving(command, port, file.parent, "/openapi.json") as origin:
        yield origin


@pytest.mark.parametrize(
    ("server", "path", "refused"),
    [
        ("kserve", "/v2/models/m", 0),
        ("mlserver", "/v2/models/m", 0),
        ("mlserver_grpc", "/m", 0),
        *(("triton", f"/v2/models/{name}", 0) for name in TRITON_MODELS),
        *(("triton_grpc", f"/{name}", 0) for name in TRITON_MODELS),
        ("mlflow", "/invocations", 0),
        ("fastapi", "/predict", 0),
        ("fastapi", "/undocumented", 1),
        ("fastapi", "/encoded", 0),
        ("fastapi", "/pixels", 0),
    ],
)
def test_with_no_option_a_server_predicts_as_the_local_model_and_is_fooled(
    request, server, path, refused
):
    model, images = (
        ea.load_model(request.getfixturevalue(server) + path, rate=1000),
        random_images(100),
    )
    truth = Linear()(images / 255).detach().softmax(1).max(1)
    clean = ea.attack(model, images, budget=1)
    assert torch.equal(clean.labels, truth.indices) and torch.allclose(
        clean.clean_confidence, truth.values, atol=1e-5
    )
    assert clean.overhead.keys() <= {"learning class names", *["form of request refused"] * refused}
    result = ea.attack(model, images[:8], None, ea.Linf(0.15), 50)
    assert result.success.sum() >= 6
    assert torch.equal(Linear().predict(result.adversarial) != truth.indices[:8], result.success)


def test_a_real_upload_as_jpeg(fastapi):
    model = ea.load_model(fastapi + "/predict/", send="jpeg", rate=1000)
    result = ea.attack(model, random_images(8), None, ea.Linf(0.15), 50)
    assert result.success.sum() >= 6 and result.distance.max() <= 38


def test_the_reason_is_shown_after_mlflows_echo(mlflow):
    with pytest.raises(ea.ModelError, match="does not match expected shape"):
        ea.attack(mlflow + "/invocations", random_images(2, (3, 32, 32)))


def test_an_unknown_model_by_grpc(triton_grpc):
    with pytest.raises(ea.ModelError, match="unknown model"):
        ea.load_model(triton_grpc + "/absent")


@pytest.mark.parametrize(
    ("server", "path", "options"),
    [
        ("kserve", "/v2/models/m", {}),
        ("kserve", "/v2/models/m/infer", {"protocol": "v2-json"}),
        ("kserve", "/v1/models/m:predict", {"shape": SHAPE}),
        ("mlserver", "/v2/models/m", {"shape": SHAPE}),
        ("triton", "/v2/models/m/versions/1", {}),
        ("triton_grpc", "/m/versions/1", {}),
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
    with pytest.raises(ea.ModelError, match=r"(?s)answered 500.*\(1, 3, 9, 9\).*layout"):
        ea.attack(ea.load_model(model, shape=(3, 9, 9)), random_images(2, (3, 9, 9)))
