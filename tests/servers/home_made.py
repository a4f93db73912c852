"""A server on 127.0.0.1 whose requests and replies have whatever form a test gives it."""

import base64
import email
import io
import json
import threading
from http.server import ThreadingHTTPServer

import numpy as np
import torch
from PIL import Image

from evo_attack.testing.toys import Linear
from tests.servers.fake import Handler

NAMES = ["ant", "bee", "cat", "dog"]


class Refuse(Exception):
    """With the status, the body and any headers."""


def pixels(file):
    picture = Image.open(io.BytesIO(base64.b64decode(file) if isinstance(file, str) else file))
    return np.array(picture).transpose(2, 0, 1) / 255


def fields_of(request):
    """Of a multipart body."""
    head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + request.body).get_payload()
    names = (part.get_param("name", header="content-disposition") for part in parts)
    return {name: part.get_payload(decode=True) for name, part in zip(names, parts, strict=True)}


def upload(request):
    return pixels(fields_of(request)["file"])


def top_class(probabilities):
    best = int(np.argmax(probabilities))
    return {"class": NAMES[best], "confidence": probabilities[best]}


class HomeMadeServer(ThreadingHTTPServer):
    """`read(request)` gives an image or a batch, and `write(probabilities)` the reply to it."""

    def __init__(self, read=upload, write=list, pages=None, model=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.read, self.write, self.pages, self.model = read, write, pages or {}, model or Linear()
        self.requests, self.answered = [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def url(self, path="/predict"):
        return f"http://127.0.0.1:{self.server_port}{path}"

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(Handler):
    @property
    def json(self):
        return json.loads(self.body)

    def do_GET(self):
        self.reply(200 if self.path in self.server.pages else 404, self.server.pages.get(self.path))

    def do_POST(self):
        server, self.body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.requests.append((self.path, self.headers, self.body))
        try:
            images = torch.tensor(np.array(server.read(self)))
            scores = server.model(images.reshape(-1, *images.shape[-3:]).float())
            probabilities = scores.detach().softmax(1).tolist()
            reply = 200, server.write(probabilities[0] if images.ndim == 3 else probabilities)
            server.answered += len(probabilities)
        except Refuse as refusal:
            reply = refusal.args
        except Exception as error:
            reply = 400, {"error": repr(error)}
        self.reply(*reply)
