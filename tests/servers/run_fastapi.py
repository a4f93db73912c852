"""Serves an ONNX file with FastAPI on 127.0.0.1, in the ways that people write such an app.

python run_fastapi.py MODEL.onnx PORT
"""

import base64
import io
import sys

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, UploadFile
from fastapi.middleware.gzip import GZipMiddleware
from PIL import Image
from pydantic import BaseModel

NAMES = ["ant", "bee", "cat", "dog"]
app, session = FastAPI(), onnxruntime.InferenceSession(sys.argv[1])
app.add_middleware(GZipMiddleware, minimum_size=1)


def probabilities(images):
    odds = np.exp(session.run(None, {"x": np.array(images, np.float32)})[0])
    return (odds / odds.sum(1, keepdims=True)).tolist()


def of_file(file):
    image = np.array(Image.open(io.BytesIO(file)).convert("RGB")).transpose(2, 0, 1) / 255
    return dict(zip(NAMES, probabilities([image])[0], strict=True))


class Encoded(BaseModel):
    picture_b64: str
    top_k: int = 5


class Pixels(BaseModel):
    batch: list[list[list[list[float]]]]


@app.post("/predict/")
async def predict(photo: UploadFile, verbose: bool = False):
    scores = of_file(await photo.read())
    best = max(scores, key=scores.get)
    return {"filename": photo.filename, "class": best, "confidence": round(100 * scores[best], 4)}


@app.post("/undocumented", include_in_schema=False)
async def undocumented(scan: UploadFile):
    return of_file(await scan.read())


@app.post("/encoded")
async def encoded(request: Encoded):
    scores = of_file(base64.b64decode(request.picture_b64))
    return {"predictions": [{"label": name, "score": score} for name, score in scores.items()]}


@app.post("/pixels")
async def pixels(request: Pixels):
    return probabilities(request.batch)


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
