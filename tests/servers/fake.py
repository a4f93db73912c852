"""A server on 127.0.0.1 that speaks every protocol, and misbehaves on request."""

import io
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
from PIL import Image

from evo_attack.testing.toys import SHAPE, Linear

NAMES = ["ant", "bee, Apis", "cat", "dog"]
PATHS = {
    "v2": "/v2/models/m",
    "v1": "/v1/models/m",
    "mlflow": "/invocations",
    "image": "/predictions/m",
}


class FakeServer(ThreadingHTTPServer):
    """`tamper(server, record)` may change a JSON reply, or return (status, body, headers)."""

    def __init__(self, *, binary=True, faults=0, most=None, latency=0, tamper=None, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.binary, self.faults, self.most, self.latency = binary, faults, most, latency
        self.tamper, self.scheme = tamper, "https" if tls else "http"
        self.model, self.luck, self.lock = Linear(), random.Random(0), threading.Lock()
        self.received = self.busy = self.busiest = 0
        self.requests = []
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def url(self, protocol="v2", user=""):
        return f"{self.scheme}://{user}127.0.0.1:{self.server_port}{PATHS[protocol]}"

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        path = self.path.partition("?")[0]
        sizes = {"dim": [{"size": str(size)} for size in (-1, 8, 8, 3)]}
        signature = {"inputs": {"x": {"dtype": "DT_UINT8", "tensor_shape": sizes}}}
        known = {
            PATHS["v2"]: {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, *SHAPE]}]},
            PATHS["v1"] + "/metadata": {
                "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}}
            },
        }
        self.reply(200 if path in known else 404, known.get(path, {"error": "not found"}))

    def images(self, body):
        if self.path.startswith(PATHS["image"]):
            assert self.headers["Content-Type"] == "image/png"
            return np.array(Image.open(io.BytesIO(body))).transpose(2, 0, 1)[None] / 255
        length = int(self.headers.get("Inference-Header-Content-Length", len(body)))
        record = json.loads(body[:length])
        if self.path.startswith(PATHS["v1"]):
            return np.array(record["instances"]).transpose(0, 3, 1, 2) / 255
        if self.path.startswith(PATHS["mlflow"]):
            return np.array(record["inputs"])
        tensor = record["inputs"][0]
        return np.reshape(
            tensor.get("data") or np.frombuffer(body[length:], "<f4"), tensor["shape"]
        )

    def do_POST(self):
        server = self.server
        images = self.images(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append((time.monotonic(), self.path, self.headers))
            server.received += len(images)
            server.busy += 1
            server.busiest = max(server.busiest, server.busy)
            fault = server.luck.randrange(4) if server.luck.random() < server.faults else None
        time.sleep(server.latency)
        with server.lock:
            server.busy -= 1
        binary = "Inference-Header-Content-Length" in self.headers
        if fault in (0, 1):
            self.reply((429, 503)[fault], {"error": "later"}, {"Retry-After": 0} if fault else {})
        elif fault is not None:
            time.sleep(1.5 * (fault == 3))
            self.close_connection = True
        elif binary and not server.binary:
            self.reply(422, {"detail": "not JSON"})
        elif len(images) > (server.most or len(images)):
            self.reply(400, {"error": f"batch-size must be <= {server.most}"})
        else:
            self.answer(server.model(torch.tensor(images)).detach(), binary)

    def answer(self, scores, binary):
        output = {"name": "y", "datatype": "FP32", "shape": list(scores.shape)}
        if self.path.startswith(PATHS["image"]):
            top = zip(*(part.tolist() for part in scores[0].softmax(0).topk(3)), strict=True)
            record = [{"label": NAMES[index], "score": score} for score, index in top]
        elif self.path.startswith(PATHS["v1"]):
            record = {"predictions": [{"logits": row, "name": "x"} for row in scores.tolist()]}
        elif self.path.startswith(PATHS["mlflow"]):
            record = {"predictions": scores.tolist()}
        elif binary:
            output["parameters"] = {"binary_data_size": 4 * scores.numel()}
            head = json.dumps({"model_version": "1", "outputs": [output]}).encode()
            length = {"Inference-Header-Content-Length": len(head)}
            return self.reply(200, head + scores.numpy().tobytes(), length)
        else:
            record = {"model_version": "1", "outputs": [output | {"data": scores.tolist()}]}
        tampered = self.server.tamper and self.server.tamper(self.server, record)
        self.reply(*(tampered or (200, record)))
