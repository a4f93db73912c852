"""What an oracle tells the run about each call to the model."""

from torch import Tensor


class Recorder:
    """Keeps what must outlive an interrupted oracle. This one keeps only the count, in memory.

    Attributes:
        sent: The images sent so far, by this oracle and by those that it succeeds.
        pending: How many of their answers `replay` has yet to give.
    """

    sent = pending = 0

    def count(self, sent: int) -> None:
        """Called before the images go out."""
        self.sent = sent

    def replay(self, images: Tensor) -> Tensor | None:
        """Earlier outputs for the first few of these images, if there are any."""
        return None

    def record(self, images: Tensor, outputs: Tensor, kept: Tensor) -> None:
        """Told of every fresh answer, and of the form in which `replay` is to give it back."""

    def flush(self) -> None:
        """The work is about to stop unfinished."""

    def remove(self) -> None:
        """The work's result has been saved."""
