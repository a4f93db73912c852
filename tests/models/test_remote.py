import json
import logging
import ssl
from email.utils import formatdate

import pytest
import torch
import trustme
from hypothesis import given
from hypothesis import strategies as st

import evo_attack as ea
from evo_attack.models.remote import connection, http
from evo_attack.models.remote.connection import Message
from evo_attack.storage.folder import RunFolder
from evo_attack.testing.toys import SHAPE, Linear, random_images, same_results
from tests.servers.fake import NAMES, FakeServer

IMAGES = random_images(12)
QUICK = {"rate": 10_000, "first_wait": 0.002}


def attack(model, **options):
    return ea.attack(model, IMAGES, None, ea.Pixel(2), 30, **options)


@pytest.mark.parametrize(
    ("protocol", "binary", "overhead"),
    [
        ("v2", True, {}),
        ("v2", False, {"binary refused": 1}),
        ("v1", True, {}),
        ("mlflow", True, {}),
    ],
)
def test_each_protocol_gives_the_local_results(protocol, binary, overhead):
    with FakeServer(binary=binary) as server:
        result = attack(ea.load_model(server.url(protocol), **QUICK))
    assert same_results(result, attack(Linear())) and result.overhead == overhead
    assert result.queries.sum() + sum(overhead.values()) == server.received


def test_top_classes_are_matched_by_name_and_not_renormalised():
    with FakeServer() as server:
        result = attack(ea.load_model(server.url("image"), class_names=NAMES[::-1], **QUICK))
    local = attack(Linear())
    assert torch.equal(result.success, local.success) and torch.equal(
        3 - result.labels, local.labels
    )
    assert torch.allclose(result.clean_confidence, local.clean_confidence)


def test_a_faulty_server_gives_the_results_of_a_sound_one():
    with FakeServer(faults=0.3, most=5) as server:
        model = ea.load_model(server.url(), in_flight=4, timeout=0.5, retries=20, **QUICK)
        result = attack(model, batch_size=12)
    assert same_results(result, attack(Linear()))
    assert set(result.overhead) == {"retries", "batch too large"}
    assert result.queries.sum() + sum(result.overhead.values()) == server.received


@pytest.mark.parametrize("most", [20, 45, 70])
def test_max_queries_holds_with_retries(most):
    with FakeServer(faults=0.3) as server:
        model = ea.load_model(server.url(), timeout=0.5, **QUICK)
        attack(model, batch_size=6, max_queries=most)
        attacked = server.received
        ea.fool(model, max_queries=most)
    assert attacked <= most and server.received - attacked <= most


def test_requests_in_flight_and_their_rate_are_limited():
    with FakeServer(latency=0.02) as server:
        ea.attack(
            ea.load_model(server.url(), in_flight=3, rate=40),
            random_images(30),
            budget=1,
            batch_size=1,
        )
    assert server.busiest <= 3 and server.requests[-1][0] - server.requests[0][0] > 0.5


def extra_row(record):
    record["outputs"][0]["data"].append([0] * 4)
    record["outputs"][0]["shape"][0] += 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (extra_row, "one row of scores per image"),
        (lambda r: r["outputs"][0]["data"][0].__setitem__(0, None), "null"),
        (lambda r: (200, b"<html>Sign in</html>"), "not JSON: .<html>Sign in"),
        (lambda r: (200, b" " * 20_000), "larger than"),
        (lambda r: r.update(model_version="2"), "version changed from '1' to '2'"),
        (lambda r: (503, {"error": "gone"}), "503: gone"),
        (lambda r: (403, {"message": "x" * 9000}), r"403: x{200} \.\.\. x{200}(?!x)"),
        (lambda r: (200, {"result": 1}), "not laid out as scores"),
    ],
)
def test_a_spoiled_reply_ends_the_run_and_keeps_what_was_finished(
    spoil, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(connection, "MOST_REPLY_BYTES", 10_000)
    with FakeServer(tamper=lambda server, record: server.received > 50 and spoil(record)) as server:
        model = ea.load_model(server.url(), protocol="v2-json", retries=2, **QUICK)
        with pytest.raises(ea.ModelError, match=message):
            attack(model, out=tmp_path)
    assert {row["status"] for row in RunFolder(tmp_path).rows()} == {"fooled", "error"}
    assert RunFolder(tmp_path).record()["state"] == "interrupted"


@pytest.mark.parametrize(("batch_size", "most"), [(1, None), (12, 2)])
def test_images_that_a_failed_call_never_sent_are_not_counted(batch_size, most, tmp_path):
    def refuse_midway(server, record):
        return server.received > 30 and (403, {"error": "The quota is used up."})

    with FakeServer(tamper=refuse_midway, most=most) as server:
        model = ea.load_model(server.url(), protocol="v2-json", in_flight=2, **QUICK)
        with pytest.raises(ea.ModelError, match="quota"):
            attack(model, batch_size=batch_size, out=tmp_path)
        server.tamper = None
        result = attack(model, batch_size=batch_size, out=tmp_path)
    assert result.summary()["total_queries"] == server.received
    assert same_results(result, attack(Linear()))


def test_retry_after_is_read_as_seconds_or_as_a_date():
    assert http._wait(Message(headers={"retry-after": "7"})) == 7
    assert http._wait(Message(headers={"retry-after": formatdate(0, usegmt=True)})) < -1e9
    assert http._wait(Message(headers={"retry-after": "Sun Nov  6 08:49:37 1994"})) < -1e9
    assert http._wait(Message(headers={"retry-after": "soon"})) is None


def test_secrets_reach_the_server_and_nothing_else(command, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("MY_TOKEN", "secret-token\n")
    (tmp_path / "headers.txt").write_bytes(b"\xef\xbb\xbf# ours\r\nX-Key: secret-header\r\n\r\n")

    def echo(server, record):
        return server.received > 8 and (
            401,
            {"error": str(server.requests[-1][1:]) + str(server.requests[-1][2])},
        )

    with FakeServer(tamper=echo) as server:
        url = server.url(user="me:secret-password@") + "?key=secret-query"
        options = (
            "--labels",
            "predicted",
            "--protocol",
            "v2-json",
            "--token-env",
            "MY_TOKEN",
            "--headers-file",
            "headers.txt",
        )
        sound = command("pixel", url, "demo:cifar10", "--limit", 2, "--budget", 2, *options)
        failed = command("pixel", url, "demo:cifar10", "--limit", 2, *options)
    _, path, headers = server.requests[0]
    assert (headers["Authorization"], headers["X-Key"]) == ("Bearer secret-token", "secret-header")
    assert path.endswith("?key=secret-query") and "at most 4 queries" in sound[2]
    assert (sound[0], failed[0]) == (0, 1) and "***" in failed[2]
    written = b"".join(path.read_bytes() for path in tmp_path.glob("runs/**/*.*"))
    assert "secret-" not in f"{sound}{failed}{caplog.text}{written}"


@pytest.mark.parametrize(
    "url", ["htp://me:secret@127.0.0.1/v2/models/m", "http://me:sec/ret@127.0.0.1/v2/models/m"]
)
def test_a_mistyped_url_is_not_repeated(url):
    with pytest.raises(ea.InputError) as refused:
        ea.load_model(url)
    assert "sec" not in str(refused.value)


def test_redirects_and_proxies_are_not_followed(monkeypatch):
    with (
        FakeServer() as other,
        FakeServer(tamper=lambda *_: (307, b"", {"Location": other.url()})) as server,
    ):
        monkeypatch.setenv("HTTP_PROXY", other.url())
        with pytest.raises(ea.ModelError, match="redirect"):
            attack(ea.load_model(server.url("mlflow")))
    assert other.requests == []


def test_tls_is_verified(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with FakeServer(tls=context) as server:
        with pytest.raises(ea.ModelError, match="(?i)certificate"):
            ea.load_model(server.url())
        assert ea.load_model(server.url(), ca_file=tmp_path / "ca.pem").shape == SHAPE


def test_a_toml_file_keeps_a_model_and_its_options(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate(NAMES))}))
    with FakeServer() as server:
        text = f'model = "{server.url("mlflow")}"\n'
        text += 'shape = [3, 8, 8]\nclass-names = "config.json"\nstd = 2'
        (tmp_path / "m.toml").write_text(text, encoding="utf-8-sig")
        model = ea.load_model(tmp_path / "m.toml", std=1)
        assert (model.shape, model.class_names, model.std) == (SHAPE, tuple(NAMES), (1,))
        with pytest.raises(ea.InputError, match="query-only method for this threat is Linf"):
            ea.attack(model, IMAGES, None, ea.PGD())
    (tmp_path / "m.toml").write_text(text + '\ntoken = "secret"')
    with pytest.raises(ea.InputError, match="unknown key 'token'"):
        ea.load_model(tmp_path / "m.toml")


KEYS = st.sampled_from(
    ["outputs", "predictions", "data", "shape", "name", "datatype", "label", "score"]
)
ANY_JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["FP32", "cat", ""]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
)


@pytest.mark.parametrize("protocol", ["v2", "mlflow", "image"])
def test_any_reply_gives_scores_or_a_clear_error(protocol):
    with FakeServer(binary=False) as server:
        model = ea.load_model(server.url(protocol), class_names=NAMES, **QUICK)

        @given(ANY_JSON, st.sampled_from([None, "outputs", "predictions"]))
        def ask(reply, key):
            server.tamper = lambda *_: (200, {key: reply} if key else reply)
            try:
                assert len(ea.attack(model, IMAGES[:1], budget=1)) == 1
            except ea.EvoAttackError as error:
                assert not str(error).startswith("The model failed")

        ask()
