"""The ways in which a model's input and classes are most often set up wrong."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from evo_attack.data.image_format import Shape
from evo_attack.models.model import Model

Options = dict[str, Any]
BGR: Options = {"channel_order": "bgr"}
_PLAIN: Options = {"input_range": (0, 1), "mean": (0,), "std": (1,)}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CIFAR = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.243, 0.261)}
_CAFFE = {"input_range": (0, 255), "mean": (103.939, 116.779, 123.68), **BGR}
_MNIST = {"mean": (0.1307,), "std": (0.3081,)}


def other_inputs(model: Model, shape: Shape) -> Iterator[Options]:
    """Each as the options that would change. A server that takes files scales them itself."""
    channels, *sides = shape
    scalings: list[Options] = [{}, {"input_range": (0, 255)}, {"input_range": (-1, 1)}]
    if channels == 1:
        scalings += [_MNIST, {"input_range": (1, 0)}]  # digits come dark on light, and the reverse
    else:
        scalings += [_IMAGENET, _CAFFE, *[_CIFAR] * (max(sides) <= 64)]
    for scaling in () if model.takes_files else scalings:
        changes = {k: v for k, v in (_PLAIN | scaling).items() if getattr(model, k) != v}
        if changes:
            yield changes
    if model.layout.startswith("flat") and channels == 3:
        yield {"layout": "flat-nhwc" if model.layout == "flat-nchw" else "flat-nchw"}


def other_channel_order(model: Model, options: Options) -> Options:
    order = options.get("channel_order", model.channel_order)
    changed = options | {"channel_order": "rgb" if order == "bgr" else "bgr"}
    return {k: v for k, v in changed.items() if k != "channel_order" or v != model.channel_order}


def other_class_orders(
    model: Model, labels: Tensor, predicted: Tensor, classes: int
) -> Iterator[tuple[str, Tensor]]:
    """A sentence for each, and the model's class for every label."""
    count = max(classes, int(labels.max()) + 1)
    for shift in (1, -1):
        text = f"Its classes are the labels {shift:+d}: one of the two counts from 1."
        yield text, torch.arange(count) + shift
    names = model.class_names if len(model.class_names) == count else list(map(str, range(count)))
    order = torch.tensor(sorted(range(count), key=names.__getitem__))
    yield "Its classes follow the alphabet, as ImageFolder numbers them.", order.argsort()
    distinct = labels.unique()
    usual = torch.stack([predicted[labels == label].mode().values for label in distinct])
    # With few images of a class, any answers would fit some order.
    if 2 * len(distinct) <= len(labels) and len(usual.unique()) >= max(2, 0.8 * len(distinct)):
        text = "It tells the classes apart, so the labels probably follow another class order."
        yield text, torch.arange(count).index_put_((distinct,), usual)
