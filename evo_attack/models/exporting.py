"""A trained model as a .pt2 file that holds its preprocessing and class names, and no pickle."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import torch

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import ImageFormat
from evo_attack.errors import InputError
from evo_attack.models.description import PREPROCESSING
from evo_attack.models.layouts import arranged
from evo_attack.models.model import Model

FORMAT = 2
"""Format 1 lacks the channel order and a publisher's transform, whose defaults fit it."""
DETAILS = "evo-attack.json"
MODEL_FILE = "model.pt2"


def export(model: Model, path: Path) -> None:
    """The network must be a module on the CPU, in eval mode."""
    assert isinstance(model.network, torch.nn.Module) and model.shape is not None
    example = torch.zeros(2, *model.shape, dtype=next(model.network.parameters()).dtype)
    example = arranged(example, model.layout)
    program = torch.export.export(
        model.network, (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    program.example_inputs = None  # which would be pickled
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which names the user's files
    details = {
        "format": FORMAT,
        "image_format": asdict(model.format),
        "class_names": model.class_names,
        **{name: getattr(model, name) for name in PREPROCESSING},
    }
    torch.export.save(program, path, extra_files={DETAILS: json.dumps(details)})


def with_details(model: Model, text: str) -> Model:
    """The model of an exported program, with what `export` stored beside it."""
    details = json.loads(text)
    if (written_as := details.pop("format")) not in (1, FORMAT):
        raise InputError(
            f"The model has format {written_as}, and this release reads {FORMAT}. Upgrade it."
        )

    def with_tuples(record: dict) -> dict:
        return {key: tuple(v) if isinstance(v, list) else v for key, v in record.items()}

    image_format = ImageFormat(**with_tuples(details.pop("image_format")))
    classes = Classes(details.pop("class_names"))
    return replace(model, format=image_format, classes=classes, **with_tuples(details))
