import os

import pytest
import torch
from hypothesis import settings

from evo_attack.cli import main

settings.register_profile("repeatable", derandomize=True, deadline=None, max_examples=30)
settings.load_profile("repeatable")
# Also in the processes that tests start: threads that spin for a busy core slow everything.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `evo-attack` in a scratch folder, and returns its exit code, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stopped.value.code, printed.out, printed.err

    return run
