"""Serves an ONNX file with KServe on 127.0.0.1. It runs in KServe's own environment.

python run_kserve.py MODEL.onnx PORT
"""

import sys

import kserve
import numpy as np
import onnxruntime
import uvicorn
from kserve.protocol.rest.server import RESTServer


class Onnx(kserve.Model):
    def __init__(self, path):
        super().__init__("m")
        self.session, self.ready = onnxruntime.InferenceSession(path), True
        self.input = self.session.get_inputs()[0]

    async def get_input_types(self):
        return [{"name": self.input.name, "datatype": "FP32", "shape": [-1, *self.input.shape[1:]]}]

    def predict(self, payload, headers=None):
        is_v1 = isinstance(payload, dict)
        images = (
            np.array(payload["instances"], np.float32) if is_v1 else payload.inputs[0].as_numpy()
        )
        scores = self.session.run(None, {self.input.name: images})[0]
        if is_v1:
            return {"predictions": scores.tolist()}
        output = kserve.InferOutput("y", list(scores.shape), "FP32")
        output.set_data_from_numpy(scores, binary_data=payload.use_binary_outputs)
        return kserve.InferResponse(
            "reply", self.name, [output], use_binary_outputs=payload.use_binary_outputs
        )


server, port = kserve.ModelServer(enable_grpc=False), int(sys.argv[2])
server.register_model(Onnx(sys.argv[1]))
app = kserve.model_server.app
RESTServer(app, server.dataplane, server.model_repository_extension, port).create_application()
uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
