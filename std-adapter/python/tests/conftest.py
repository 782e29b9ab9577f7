import os
import signal
from collections.abc import Iterator

import pytest

import embersync

# torch reads this when it is imported, which some test files do not need.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background jobs ignore Ctrl-C, and so would the programs that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def job() -> Iterator[embersync.Job]:
    """A fresh job in this process, which modules use by default."""
    import torch

    torch.manual_seed(0)
    with embersync.connect() as job:
        yield job
