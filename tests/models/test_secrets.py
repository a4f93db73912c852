import base64
import html
import json
import traceback
from urllib.parse import quote, quote_plus

import pytest

import evo_attack as ea
from evo_attack.testing.toys import random_images
from tests.servers.fake import FakeServer

TOKEN = "Zq7+Xw/9&Kp<Lm2Vb8Ty=="
ECHOES = {
    "json": lambda text: json.dumps({"errors": [text]}).replace("=", "\\u003d").replace("/", "\\/"),
    "json twice": lambda text: json.dumps([json.dumps("".join(f"\\u{ord(c):04x}" for c in text))]),
    "html": html.escape,
    "html numbers": lambda text: "".join(f"&#x{ord(letter):x};" for letter in text),
    "url": lambda text: quote(quote_plus(text)),
    "form": lambda text: text.replace("+", " "),
    "cut short": lambda text: f"{text[:12]}...",
    "both ends": lambda text: f"{text[:11]}...{text[-4:]}",
    "at our own cut": lambda text: "." * 285 + text,
    "upper case": str.upper,
    "wrapped": lambda text: f"{text[:18]}\n{text[18:]}",
    "utf-16": lambda text: text.encode("utf-16-le").decode(),
    "base 64": lambda text: base64.b64encode(text.encode()).decode(),
}


def everything_about(error):
    return "".join(traceback.format_exception(error)).lower()


def assert_masked(message):
    pieces = [TOKEN[at : at + 4] for at in range(len(TOKEN) - 3)]
    pieces.append(base64.b64encode(TOKEN[2:11].encode()).decode())
    assert [piece for piece in pieces if piece.lower() in message] == []


@pytest.mark.parametrize("echo", ECHOES)
def test_a_token_is_masked_however_it_comes_back(monkeypatch, echo):
    monkeypatch.setenv("TOKEN", TOKEN)

    def refuse(server, _):
        return 401, ECHOES[echo](server.requests[-1][2]["Authorization"]).encode()

    with FakeServer(tamper=refuse) as server, pytest.raises(ea.ModelError) as refused:
        ea.attack(ea.load_model(server.url("mlflow"), token_env="TOKEN"), random_images())
    assert "***" in str(refused.value)
    assert_masked(everything_about(refused.value))


def test_a_token_among_the_names_of_a_reply(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    reply = {"predictions": {TOKEN: [[1.0, 2.0]], "other": [[3.0, 4.0]]}}
    with (
        FakeServer(tamper=lambda *_: (200, reply)) as server,
        pytest.raises(ea.InputError) as error,
    ):
        ea.attack(ea.load_model(server.url("mlflow"), token_env="TOKEN"), random_images())
    assert "Choices: ***" in str(error.value)
    assert_masked(everything_about(error.value))


URLS = [
    "http://bob:SECRET@127.0.0.1:9/invocations",
    "https://SECRET@127.0.0.1:9/invocations",
    "http://127.0.0.1:9/invocations?SECRET",
    "127.0.0.1:9/invocations?key=SECRET",
    "bob:SECRET@127.0.0.1:9/invocations",
    "SECRET@127.0.0.1:9/invocations",
    "localhost:9/invocations?SECRET",
]


@pytest.mark.parametrize("url", URLS)
def test_a_url_in_the_wrong_place_or_without_its_scheme(command, url):
    places = [
        ("linf", "demo:mnist", url),
        ("linf", "demo:mnist", "demo:mnist", url),
        ("linf", "demo:mnist", "demo:mnist", "--labels", url),
        ("linf", "demo:mnist", "demo:mnist", "--class-names", url),
        ("linf", "demo:mnist", "demo:mnist", "--budget", url),
        ("replay", url, "demo:mnist"),
        (url, "demo:mnist"),
    ]
    if "://" not in url:
        places += [("linf", url, "demo:mnist"), ("linf", url, "demo:mnist", "--rate", 5)]
    for arguments in places:
        code, printed, complaint = command(*arguments)
        assert code == 2 and "SECRET" not in printed + complaint, arguments


@pytest.mark.parametrize("name", ["icon@2x.png", "photos/what?.png", "nets.py:build", "C:\\a@b"])
def test_ordinary_names_are_still_shown(name):
    with pytest.raises(ea.InputError) as error:
        ea.load_images(name)
    assert name in str(error.value)
