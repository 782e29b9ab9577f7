"""The choice between host memory and a GPU for a module's table."""

import functools
from typing import NamedTuple

import torch
from torch import nn

from .. import InvalidError, Job, Table, _native


class DeviceStorage(NamedTuple):
    """The GPU of a table whose ids, rows and gradients can stay there."""

    device: torch.device
    table: Table
    job: _native.Job


def parse_storage(storage: str | torch.device) -> str:
    """Returns `storage` as "cpu", "cuda" or "cuda:N". Raises an `embersync.Error` if it is invalid or unavailable."""
    name = str(storage)
    kind, _, index = name.partition(":")
    if name != "cpu" and not (name == "cuda" or (kind == "cuda" and index.isdecimal())):
        raise InvalidError(f"storage must be 'cpu', 'cuda' or 'cuda:N', got {storage!r}")
    if name != "cpu" and not torch.cuda.is_available():
        # This raises if the driver is missing.
        open_device(0)
    return name


@functools.cache
def open_device(index: int | None) -> tuple[torch.device, _native.Device]:
    """Returns the GPU with `index`, for torch and for tables."""
    assert index is not None
    device = _native.Device(index)
    if not torch.cuda.is_available():
        raise InvalidError(f"storage='cuda' needs a build of PyTorch with CUDA, got {torch.__version__}")
    return torch.device("cuda", index), device


def place_table(job: Job, name: str, storage: str, module: nn.Module | None) -> torch.device | None:
    """Makes `job` store the table `name` in `storage` when it is declared, and returns its GPU. Collective.

    Without an index, that is the GPU that `module` was moved to, if any, and otherwise the current one.
    """
    if storage == "cpu":
        return None
    if name in job._loaded_tables:
        raise InvalidError(f"table {name} was loaded into host memory: build its module before job.load")
    index = torch.device(storage).index
    if index is None and torch.cuda.is_available():
        weight = getattr(module, "weight", None)
        index = weight.device.index if weight is not None and weight.device.type == "cuda" else None
        index = torch.cuda.current_device() if index is None else index
    torch_device, device = open_device(index)
    _native.set_table_device(job._native, name, device)
    job._has_device_tables = True
    return torch_device


def create_device_storage(job: Job, table: Table, device: torch.device | None) -> DeviceStorage | None:
    """Returns None if the lookups of `table`, which is on `device`, must pass through the host."""
    if device is None or not _native.supports_device_calls(table):
        return None
    return DeviceStorage(device, table, job._native)
