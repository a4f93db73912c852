"""A run's first question and answer, asked again on resuming.

No checksum shows that a function was edited or a server redeployed, but its answer does.
"""

import torch
from torch import Tensor

from evo_attack.errors import InputError
from evo_attack.image_format import shape_of
from evo_attack.oracle import Oracle
from evo_attack.randomness import private_global_generators
from evo_attack.recorder import Recorder
from evo_attack.runs.checkpoints import Checkpoint
from evo_attack.runs.executors import Bench, Executor, Job
from evo_attack.runs.folder import WITNESS, RunFolder
from evo_attack.settings import EngineSettings
from evo_attack.tally import Tally

CAUSE = "checking the model on resuming"


def check_same_model(executor: Executor, folder: RunFolder | None, room: int | None) -> Tally:
    """The cost of all such checks so far. `room` is what `max_queries` has left beside them."""
    checkpoint = Checkpoint(folder, WITNESS)
    if not (saved := checkpoint.load()):
        return Tally()
    witness, spent = saved[0], saved[1].get("spent", 0)
    recorder = Recorder()
    if room is None or room - spent >= 2:
        try:
            same = executor.start(Job(_answers_alike, witness, recorder))()
        finally:
            spent += recorder.sent
            checkpoint.save(witness, {"spent": spent})
        if not same:
            raise InputError(
                f"The model has changed since the run in {folder and folder.path} was saved: it "
                "gives another answer to its first image. Choose a new folder."
            )
    return Tally(spent, {CAUSE: spent} if spent else {})


def _answers_alike(bench: Bench, witness: dict[str, Tensor]) -> bool:
    """A model that also disagrees with itself is random, and gets the benefit of the doubt."""
    image = witness["image"].to(bench.session.device)
    shape = shape_of(image)
    oracle = Oracle(bench.session, shape, EngineSettings(), recorder=bench.recorder)
    oracle.open(1, 2)

    def agrees(outputs: Tensor, other: Tensor) -> bool:
        tolerance = oracle.rounding * (1 + float(other.nan_to_num(0, 0, 0).abs().max()))
        return outputs.shape == other.shape and torch.allclose(
            outputs.double(), other.double(), rtol=0, atol=tolerance, equal_nan=True
        )

    with private_global_generators():
        first = oracle.outputs(image).cpu()
        if agrees(first, witness["outputs"]):
            return True
        return not agrees(first, oracle.outputs(image).cpu())
