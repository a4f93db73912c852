"""An ONNX file as an MLflow model that answers in a frame. It runs in MLflow's own environment.

python mlflow_model.py MODEL.onnx FOLDER
"""

import sys

import mlflow
import numpy as np
import onnxruntime
import pandas as pd

NAMES = ["ant", "bee", "cat", "dog"]


class Onnx(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.session = onnxruntime.InferenceSession(context.artifacts["file"])

    def predict(self, context, model_input, params=None):
        odds = np.exp(self.session.run(None, {"x": model_input})[0])
        return pd.DataFrame(odds / odds.sum(1, keepdims=True), columns=NAMES)


images = mlflow.types.TensorSpec(np.dtype(np.float32), (-1, 3, 8, 8))
mlflow.pyfunc.save_model(
    sys.argv[2],
    python_model=Onnx(),
    artifacts={"file": sys.argv[1]},
    signature=mlflow.models.ModelSignature(mlflow.types.Schema([images])),
    pip_requirements=[],
)
