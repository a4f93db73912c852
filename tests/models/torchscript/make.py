"""Writes the files beside it. It needs torch 2.14, since later releases cannot write them."""

import io
import zipfile
from pathlib import Path

import torch

from evo_attack.testing.toys import convolutional, random_images

network = convolutional().eval()
modules = {
    "scripted": torch.jit.script(network),
    "traced": torch.jit.trace(network, random_images() / 255),
    "frozen": torch.jit.freeze(torch.jit.script(network)),
}
for name, module in modules.items():
    torch.jit.save(module, saved := io.BytesIO())
    with (
        zipfile.ZipFile(saved) as whole,
        zipfile.ZipFile(Path(__file__).with_name(f"{name}.pt"), "w") as kept,
    ):
        for member in whole.namelist():
            if not member.endswith(".debug_pkl"):  # which names the files that it was made from
                kept.writestr(member, whole.read(member))
