"""Where work runs: in this process, or on Dask workers, behind one interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from evo_attack.executors.jobs import Executor, InProcess
from evo_attack.executors.pooling import open_pool
from evo_attack.models.model import Model
from evo_attack.models.session import open_session
from evo_attack.settings import EngineSettings


@contextmanager
def open_executor(
    model: Model,
    engine: EngineSettings,
    surrogates: Sequence[Model] = (),
    pooled: Callable[[torch.device], int] = lambda device: 1,
) -> Iterator[Executor]:
    """`pooled` says how many jobs are to share their batches, if they run in this process."""
    if engine.workers is None and engine.scheduler is None:
        with open_session(model, engine.device, engine.compile) as session:
            if (slots := pooled(session.device)) > 1:
                with open_pool(session, slots) as executor:
                    yield executor
            else:
                yield InProcess(session, surrogates)
    else:
        from evo_attack.executors.cluster import open_cluster  # which needs the extra

        with open_cluster(model, engine, surrogates) as executor:
            yield executor


@contextmanager
def shared_workers(engine: EngineSettings) -> Iterator[EngineSettings]:
    """Start local workers once, for several runs."""
    if engine.workers is None:
        yield engine
    else:
        from evo_attack.executors.cluster import local_scheduler

        with local_scheduler(engine) as shared:
            yield shared
