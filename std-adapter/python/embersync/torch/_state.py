"""A table's entries in the `state_dict` of its module and of its optimizer."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import InvalidError, MismatchError
from ._binding import Binding
from ._dense_weights import attach_write_back, read_weights
from ._placeholder import WriteBack, WriteThroughTensor
from ._private import disable_torch_function, is_called_to_plan_checkpoint_load

_has_tables = ContextVar("has_tables", default=True)


@contextmanager
def tables_left_out() -> Iterator[None]:
    """Excludes rows and their state from `state_dict` and `load_state_dict`, for use with `job.save` and `job.load`.

    Example:
        >>> with embersync.torch.tables_left_out():
        ...     torch.save(model.state_dict(), rank_data)
        >>> job.save("checkpoint", rank_data.getvalue())
    """
    token = _has_tables.set(False)
    try:
        yield
    finally:
        _has_tables.reset(token)


def are_tables_included() -> bool:
    return _has_tables.get()


class _SavedSize:
    """Resizes `snapshot` to the size that it is compared with."""

    def __init__(self, snapshot: "Snapshot") -> None:
        self._snapshot = snapshot

    def __ne__(self, saved_size: Any) -> bool:
        write_back = self._snapshot.write_back
        with disable_torch_function():
            self._snapshot.data = write_back.values.data = self._snapshot.new_empty(saved_size)
        write_back.mark_flushed()
        return False


class Snapshot(WriteThroughTensor):
    """The bytes of a table's written rows. Overwriting them with another snapshot loads that one."""

    def size(self, *args: Any, **kwargs: Any) -> Any:
        # `torch.distributed.checkpoint` loads in place, and has no interface for a tensor whose size varies.
        return _SavedSize(self) if is_called_to_plan_checkpoint_load() else super().size(*args, **kwargs)


def create_snapshot(binding: Binding, load: Callable[[Binding, Tensor], None], is_empty: bool = False) -> Tensor:
    """Returns a snapshot of the table, or an empty tensor, which calls `load` when it is overwritten."""
    array = np.empty(0, np.uint8) if is_empty else binding.job._native.snapshot(binding.get_table())
    with torch.inference_mode(False):
        snapshot = torch.from_numpy(array)
    binding_reference = weakref.ref(binding)

    def write_snapshot(values: Tensor) -> None:
        if (binding := binding_reference()) is not None:
            load(binding, values)

    return Snapshot.wrap(snapshot, WriteBack(snapshot, write_snapshot))


def _restore_snapshot(binding: Binding, snapshot: Tensor, weights_only: bool) -> None:
    if snapshot.dtype != torch.uint8 or snapshot.dim() != 1:
        raise InvalidError(
            f"the snapshot of table {binding.name} must be a 1-D uint8 tensor, got {snapshot.dim()}-D {snapshot.dtype}"
        )
    binding.job._native.restore(binding.get_table(), snapshot.contiguous().numpy(force=True), weights_only)
    binding.direct_rule = None


def get_weights_key(binding: Binding) -> str:
    """Returns "weight" for a table that fits a dense tensor, and "snapshot" for a hashed or larger one."""
    return "weight" if binding.fits_dense_tensor else "snapshot"


def get_weights(binding: Binding) -> Tensor:
    """Returns the value for `get_weights_key`."""
    if not binding.fits_dense_tensor:
        return create_snapshot(binding, load_snapshot_weights)
    return attach_write_back(binding, read_weights(binding, torch.float32, torch.device("cpu")), load_dense_weights)


def load_dense_weights(binding: Binding, weights: Tensor) -> None:
    """Collective."""
    binding.assign_all(weights, is_pretrained=None)
    if binding.pending_snapshot is not None:
        restore_optimizer_state(binding, binding.pending_snapshot)


def load_snapshot_weights(binding: Binding, snapshot: Tensor) -> None:
    """Collective."""
    if binding.job._should_skip_collective():
        return
    table = binding.get_table()
    # Optimizer state and ages are stored with their rows, so a table that has them restores them from the snapshot.
    has_state = table.steps and (table.state_len or binding.settings.lifecycle)
    _restore_snapshot(binding, snapshot, weights_only=not has_state)
    binding.pending_snapshot = None


def restore_optimizer_state(binding: Binding, snapshot: Tensor) -> None:
    """Restores all of `snapshot`, then reassigns the previous weights of the rows that differ. Collective."""
    job = binding.job
    ids, previous_weights = np.empty(0, np.int64), np.empty((0, binding.dim), np.float32)
    if job.rank == 0 and binding.fits_dense_tensor:
        ids, previous_weights = np.arange(binding.rows or 0), binding.pull_all().numpy()
    elif job.rank == 0:
        ids, previous_weights = binding.get_table().written()
    try:
        _restore_snapshot(binding, snapshot, weights_only=False)
    except MismatchError:
        # An optimizer that has not stepped may differ from the saved one, whose settings a scheduler had changed.
        if binding.get_table().steps or (settings := binding.get_table().optimizer) is None:
            raise
        table = binding.recreate_table(binding.name)
        try:
            _restore_snapshot(binding, snapshot, weights_only=False)
        except MismatchError:
            table.set_optimizer(settings)
            raise
    # Assigning a row rounds its later updates differently, so the snapshot is restored again if its weights follow.
    has_other_weights = job.broadcast(binding.assign_changed_rows(ids, previous_weights)) > 0
    binding.pending_snapshot = snapshot if has_other_weights else None


def reset_optimizer_state(binding: Binding) -> None:
    """Keeps the table's weights and optimizer, and gives it the state of step 0. Collective."""
    job, table = binding.job, binding.get_table()
    if table.state_len and table.steps:
        job._native.restore(table, job._native.snapshot(table) if job.rank == 0 else np.empty(0, np.uint8), True)
    binding.pending_snapshot = None
