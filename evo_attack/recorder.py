"""What an oracle tells the run about each call to the model."""

from torch import Tensor


class Recorder:
    """Keeps what must outlive an interrupted oracle. This one keeps only the count, in memory.

    Attributes:
        sent: The images sent so far, by this oracle and by those that it succeeds.
        pending: How many of their answers `replay` has yet to give.
    """

    sent = pending = 0
    first: tuple[Tensor, Tensor] | None = None

    def count(self, sent: int) -> None:
        """Called before the images go out."""
        self.sent = sent

    def replay(self, images: Tensor) -> Tensor | None:
        """Earlier outputs for the first few of these images, if there are any."""
        return None

    def record(self, images: Tensor, outputs: Tensor) -> None:
        """Told of every fresh answer. The first is kept, to recognise the model by."""
        if self.first is None:
            self.first = images[:1].to("cpu", copy=True), outputs[:1].to("cpu", copy=True)
