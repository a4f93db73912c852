"""A classifier together with its preprocessing and class names."""

from dataclasses import dataclass

from torch import Tensor, nn

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import ImageFormat, Shape
from evo_attack.models.backend import Backend
from evo_attack.models.description import Description
from evo_attack.models.layouts import has_batch_axis, read_sizes
from evo_attack.models.session import open_session
from evo_attack.settings import Layout


@dataclass(frozen=True, eq=False)
class Model(Description):
    """What `load_model` returns. It has a `name`, a `shape`, `class_names` and a `network`."""

    def __call__(self, images: Tensor) -> Tensor:
        """The (N, outputs) scores for uint8 or [0, 1] float NCHW images, on their device."""
        device = images.device
        if images.requires_grad and isinstance(self.network, nn.Module):
            # Weights that followed the images would be gone again before the backward pass.
            device = next((weight.device for weight in self.network.parameters()), device)
        with open_session(self, str(device), waits=True) as session:
            return session.scores(images.to(device)).to(images.device)

    @classmethod
    def of_backend(
        cls, backend: Backend, name: str, shape: Shape | None, layout: Layout | None
    ) -> Model:
        declared = list(backend.sizes or [None])
        is_batched = not backend.sizes or has_batch_axis(declared, shape, layout)
        batch, *sizes = declared if is_batched else [1, *declared]
        shape, layout, channels = read_sizes(sizes, shape, layout)
        return cls(
            backend,
            name,
            ImageFormat(shape, likely_channels=channels),
            Classes(backend.class_names),
            layout=layout,
            input_range=(0, 255) if backend.dtype.kind in "iu" else (0, 1),
            differentiable=False,
            batch_limits=(batch, batch) if batch else (1, backend.most_per_call),
        )
