"""Every form of request reaches the model with the very pixels that were meant."""

import gzip
import hashlib
import json
import logging
import socket
import ssl
import struct
import time

import httpx2
import numpy as np
import pytest
import torch
import trustme

import evo_attack as ea
from evo_attack.models.remote import connection
from evo_attack.testing.toys import SHAPE, Linear, random_images
from tests.servers.fake import FakeServer
from tests.servers.home_made import HomeMadeServer, Refuse, fields_of, pixels, upload

IMAGES = random_images(5)
TRUTH = Linear()(IMAGES / 255).detach().softmax(1)
QUICK = {"rate": 10_000, "first_wait": 0.002}
WRONG_FORM = "form of request refused"


def assert_reached(server, path="/predict", overhead=None, **options):
    model = ea.load_model(server.url(path), **QUICK | options)
    result = ea.attack(model, IMAGES, budget=1)
    assert torch.equal(result.labels, TRUTH.argmax(1))
    assert torch.allclose(result.clean_confidence, TRUTH.amax(1))
    assert overhead is None or result.overhead == overhead
    return result


def fastapi_like(request):
    if "photo" not in (fields := fields_of(request)):
        raise Refuse(422, {"detail": [{"type": "missing", "loc": ["body", "photo"]}]})
    return pixels(fields["photo"])


def flask_like(request):
    if request.headers["Content-Type"] != "image/png":
        raise Refuse(200, {"error": "no picture"})
    return pixels(request.body)


@pytest.mark.parametrize(
    ("read", "refused"),
    [
        (upload, 0),
        (lambda r: pixels(fields_of(r)["image"]), 1),
        (fastapi_like, 1),
        (flask_like, 2),
        (lambda r: pixels(r.json["image"]), 3),
        (lambda r: pixels(r.json["image"].split("data:image/png;base64,")[1]), 4),
    ],
)
def test_the_usual_forms_are_found_unaided(read, refused):
    with HomeMadeServer(read) as server:
        result = assert_reached(server, overhead={WRONG_FORM: refused} if refused else {})
    assert result.summary()["total_queries"] == len(server.requests)


def only_with_a_slash(request):
    assert request.path == "/predict/"
    return upload(request)


def with_a_form_field(request):
    assert fields_of(request)["mode"] == b"fast"
    return pixels(fields_of(request)["scan"])


def one_array(request):
    assert np.ndim(request.json["x"]) == 3
    return request.json["x"]


@pytest.mark.parametrize(
    ("read", "options"),
    [
        (only_with_a_slash, {"path": "/predict/"}),
        (with_a_form_field, {"protocol": "upload", "input_name": "scan", "body": {"mode": "fast"}}),
        (lambda r: pixels(r.json["b64"]), {"protocol": "json", "input_name": "b64"}),
        (
            lambda r: r.json["input_data"],
            {"send": "array", "input_name": "input_data", "path": "/score"},
        ),
        (one_array, {"send": "array", "input_name": "x"}),
        (
            lambda r: np.transpose(r.json, (0, 3, 1, 2)) / 255,
            {"body": '"$images"', "send": "array", "layout": "nhwc", "input_range": (0, 255)},
        ),
        (lambda r: pixels(r.json["a"][0]["b"]), {"body": '{"a": [{"b": "$image"}], "k": 5}'}),
        (lambda r: pixels(r.json["data"][0].partition(",")[2]), {"body": {"data": ["$data_url"]}}),
        (lambda r: list(map(pixels, r.json["all"])), {"body": {"all": "$images"}}),
        (lambda r: r.json["input_data"], {"path": "/invocations", "input_name": "input_data"}),
    ],
)
def test_options_describe_any_other_request(read, options):
    with HomeMadeServer(read) as server:
        assert_reached(server, **options)


def test_a_toml_file_describes_request_and_reply(tmp_path):
    with HomeMadeServer(
        lambda r: pixels(r.json["in"]["b"]), lambda p: {"a": p, "b": p[::-1]}
    ) as server:
        text = f'model = "{server.url()}"\nreply-scores = "a"\n[body.in]\nb = "$image"'
        (tmp_path / "m.toml").write_text(text)
        assert torch.allclose(ea.load_model(tmp_path / "m.toml")(IMAGES), TRUTH)


def test_a_refusal_of_every_form_shows_what_was_tried():
    with HomeMadeServer(lambda r: r.json["odd"]) as server, pytest.raises(ea.ModelError) as error:
        assert_reached(server)
    for word in (
        "multipart/form-data",
        'name="file"',
        "image/png",
        "KeyError('odd')",
        "input_name",
    ):
        assert word in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"body": "{"}, "must be JSON"),
        ({"body": {"a": 1}, "protocol": "json"}, "exactly one of"),
        ({"send": "array", "protocol": "upload"}, "goes with the protocol json"),
        ({"reply_scores": "a[["}, "JMESPath"),
        ({"jpeg_quality": 101}, "1 to 100"),
        ({"jpeg_quality": 90, "send": "png"}, "cannot go with"),
        ({"proxy": "nowhere"}, "proxy is a URL"),
        ({"auth": "me:secret"}, "auth names nothing"),
        ({"timeuot": 1}, "no option timeuot"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with HomeMadeServer() as server, pytest.raises(ea.InputError, match=message) as error:
        ea.load_model(server.url(), **options)
    assert "secret" not in str(error.value) and not server.requests


def tensorflow(signature, dtype, *sizes):
    declared = {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(size)} for size in sizes]}}
    signatures = {"signature_def": {signature: {"inputs": {"x": declared}}}}
    return {"/v1/models/m/metadata": {"metadata": {"signature_def": signatures}}}


def test_tensorflow_serving_takes_files_under_a_named_signature():
    def read(request):
        assert request.json["signature_name"] == "classify"
        return [pixels(row["b64"]) for row in request.json["instances"]]

    pages = tensorflow("classify", "DT_STRING", -1)
    with HomeMadeServer(read, lambda p: {"predictions": p}, pages) as server:
        assert_reached(server, "/v1/models/m", {}, signature_name="classify")
        with pytest.raises(ea.InputError, match="signatures are classify"):
            ea.load_model(server.url("/v1/models/m"))


def test_a_batch_over_vertexs_limit_is_split():
    def read(request):
        if len(request.json["instances"]) > 2:
            raise Refuse(400, {"error": {"message": "Request payload size exceeds the limit"}})
        return request.json["instances"]

    with HomeMadeServer(read, lambda p: {"predictions": p, "deployedModelId": "1"}) as server:
        assert_reached(server, "/v1/projects/p/endpoints/1:predict", {"batch too large": 4})


def triton(datatype, shape, most=0, optional=()):
    inputs = [{"name": "x", "datatype": datatype, "shape": shape}]
    inputs += [{"name": name, "datatype": "FP32", "shape": [-1, 1, 1, 1]} for name in optional]
    config = {"max_batch_size": most, "input": [{"name": n, "optional": True} for n in optional]}
    pages = {"/v2": {"extensions": ["model_configuration"]}, "/v2/models/m/config": config}
    return pages | {"/v2/models/m": {"inputs": inputs}}


def read_tensor(request):
    length = int(request.headers["Inference-Header-Content-Length"])
    (tensor,), raw = json.loads(request.body[:length])["inputs"], request.body[length:]
    declared = request.server.pages["/v2/models/m"]["inputs"][0]["shape"]
    assert all(want in (-1, got) for want, got in zip(declared, tensor["shape"], strict=True))
    if tensor["datatype"] == "FP32":
        return np.frombuffer(raw, "<f4").reshape(-1, *SHAPE)
    if tensor["datatype"] == "UINT8":
        return [pixels(raw)]
    files = []
    while raw:
        (size,), raw = struct.unpack("<I", raw[:4]), raw[4:]
        files, raw = [*files, raw[:size]], raw[size:]
    return list(map(pixels, files))


@pytest.mark.parametrize(
    "pages",
    [
        triton("BYTES", [-1, 1], 8),
        triton("BYTES", [1]),
        triton("UINT8", [-1]),
        triton("UINT8", [-1, -1], 8),
        triton("FP32", [3, 8, 8]),
        triton("FP32", [-1, 3, 8, 8], 8, optional=["temperature"]),
    ],
)
def test_tritons_inputs(pages):
    def write(p):
        return {"outputs": [{"name": "y", "datatype": "FP32", "shape": [len(p), 4], "data": p}]}

    with HomeMadeServer(read_tensor, write, pages) as server:
        assert_reached(server, "/v2/models/m", {})


def test_the_reason_after_an_echoed_input_is_shown():
    def read(request):
        raise Refuse(400, {"message": f"Bad input {request.json}. Error: the shape is wrong"})

    with HomeMadeServer(read) as server, pytest.raises(ea.ModelError, match="the shape is wrong"):
        assert_reached(server, "/invocations", shape=(3, 32, 32))


def test_a_cold_start_is_waited_for(monkeypatch, caplog):
    def read(request):
        if len(request.server.requests) <= 10:
            raise Refuse(503, {"error": "loading"}, {"Retry-After": 0})
        return upload(request)

    with HomeMadeServer(read) as server, caplog.at_level(logging.WARNING):
        assert_reached(server, overhead={"retries": 10})
    assert "as if it were starting" in caplog.text
    with HomeMadeServer(read) as server, pytest.raises(ea.ModelError, match="503"):
        assert_reached(server, retries=8)
    monkeypatch.setattr(connection, "COLD_START", 0)
    with HomeMadeServer(read) as server, pytest.raises(ea.ModelError, match="503"):
        assert_reached(server)


def test_a_gzip_reply():
    def write(p):
        raise Refuse(200, gzip.compress(json.dumps(p).encode()), {"Content-Encoding": "gzip"})

    with HomeMadeServer(write=write) as server:
        assert_reached(server)


def test_a_gzip_reply_cannot_pass_the_limit_on_size(monkeypatch):
    def write(p):
        raise Refuse(200, gzip.compress(b" " * 20_000), {"Content-Encoding": "gzip"})

    monkeypatch.setattr(connection, "MOST_REPLY_BYTES", 10_000)
    with HomeMadeServer(write=write) as server, pytest.raises(ea.ModelError, match="larger than"):
        assert_reached(server)


def test_a_renewed_token_is_read_again(tmp_path):
    def read(request):
        wanted = "first" if request.server.answered < 2 else "second"
        (tmp_path / "new").write_text(wanted)
        (tmp_path / "new").replace(tmp_path / "token")
        if request.headers["Authorization"] != f"Bearer {wanted}":
            raise Refuse(401, {"error": "expired"})
        return upload(request)

    (tmp_path / "token").write_text("first")
    with HomeMadeServer(read) as server:
        assert_reached(server, overhead={"retries": 1}, token_file=tmp_path / "token", in_flight=1)


def test_a_proxy_is_used_when_it_is_named(tmp_path):
    with HomeMadeServer() as target, HomeMadeServer() as proxy:
        address = proxy.url("").replace("//", "//me:secret-word@")
        model = ea.load_model(target.url(), proxy=address, **QUICK)
        ea.attack(model, IMAGES, budget=1, out=tmp_path)
    path, headers, _ = proxy.requests[0]
    assert path == target.url() and headers["Proxy-Authorization"] and not target.requests
    assert all(b"secret-word" not in file.read_bytes() for file in tmp_path.glob("*.*"))


class Signer(httpx2.Auth):
    requires_request_body = True

    def auth_flow(self, request):
        request.headers["X-Signature"] = hashlib.sha256(b"key" + request.content).hexdigest()
        yield request


def signed(request):
    if request.headers["X-Signature"] != hashlib.sha256(b"key" + request.body).hexdigest():
        raise Refuse(403, {"message": "bad signature"})
    return upload(request)


@pytest.mark.parametrize("auth", [Signer(), f"{__file__}:Signer"])
def test_a_hook_signs_each_request(auth, tmp_path):
    with HomeMadeServer(signed) as server:
        assert_reached(server, overhead={}, auth=auth)
        ea.attack(ea.load_model(server.url(), auth=auth), IMAGES[:1], budget=1, out=tmp_path)
    assert "Signer" in (tmp_path / "run.json").read_text()


def test_a_signature_and_a_key_in_the_body_are_never_shown(tmp_path):
    def read(request):
        if request.server.answered:
            raise Refuse(403, f"{request.headers['X-Signature']} {request.json['key']}")
        return pixels(request.json["image"])

    with HomeMadeServer(read) as server:
        model = ea.load_model(
            server.url(), auth=Signer(), body={"key": "k3y-w0rd", "image": "$image"}
        )
        ea.attack(model, IMAGES[:1], budget=1, out=tmp_path)
        with pytest.raises(ea.ModelError, match=r'403: "\*\*\* \*\*\*"'):
            model(IMAGES[:1])
    assert all(b"k3y-w0rd" not in file.read_bytes() for file in tmp_path.glob("*.*"))
    assert "k3y" not in model.network.first_exchange[0]


def test_a_dropped_handshake_is_tried_again(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    class Dropping(FakeServer):
        drops = 2

        def get_request(self):
            plain, address = self.socket.accept()
            if self.drops:
                self.drops -= 1
                time.sleep(0.05)
                plain.recv(2**16)
                plain.shutdown(socket.SHUT_RDWR)
                raise OSError
            return context.wrap_socket(plain, server_side=True), address

    with Dropping() as server:
        url = server.url("mlflow").replace("http", "https")
        result = ea.attack(
            ea.load_model(url, ca_file=tmp_path / "ca.pem", **QUICK), IMAGES, budget=1
        )
    assert result.overhead == {"retries": 2}
