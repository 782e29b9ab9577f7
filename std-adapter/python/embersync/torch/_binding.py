"""The link between a module and its table: the table, its pending gradients, and access to all of its weights."""

import dataclasses
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import FullError, InvalidError, Job, NotFiniteError, Table
from .._arrays import Floats, Ids
from .._connect import call_when_connected
from .._settings import Init
from .._table_owner import CheckpointPreview
from ._gradient import to_host
from ._gradient_buffer import GradientBuffer
from ._operators import register_binding
from ._table_slot import TableSettings, TableSlot

#: The maximum size of a table that is copied into one dense tensor, in bytes.
MAX_DENSE_BYTES = 4 << 30

# Replaces a parameter that was freed before the backward pass.
_FROZEN_PARAMETER = torch.empty(0, device="cpu")


class Binding(TableSlot, GradientBuffer):
    """One module's table. The parameter owns it, and it has no strong reference back, so no cycle delays freeing it."""

    def __init__(self, job: Job | None, name: str | None, path: str | None, settings: TableSettings) -> None:
        GradientBuffer.__init__(self)
        self.output_dtype, self.handle = torch.float32, register_binding(self)
        self.parameter_reference = weakref.ref(_FROZEN_PARAMETER)
        # Whether the table's job has started and has several ranks.
        self.is_distributed = False
        # Changes whenever the weights may have changed.
        self.weights_version = 0
        self.has_assigned_weights = False
        # Weights that were assigned before the job started.
        self._deferred_weights: Tensor | None = None
        # The optimizer of `embersync.torch` that holds the table, which torch's optimizers then skip.
        self.table_optimizer_reference: weakref.ref[Any] | None = None
        # Identifies the optimizer whose state the table has.
        self.optimizer_token: object = None
        # The update rule for which the table's own optimizer needs nothing but the gradients.
        self.direct_rule: object = None
        # An optimizer's snapshot that was loaded before the weights that belong to it.
        self.pending_snapshot: Tensor | None = None
        # The `id` of the last `state_dict` that has the weights, and their tensor in it.
        self.last_saved_weights: tuple[int, weakref.ref[Tensor]] | None = None
        # The results of the parameter's `data` and `detach()`.
        self.weight_aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        TableSlot.__init__(self, job, name, path, settings)

    @property
    def parameter(self) -> Tensor:
        parameter = self.parameter_reference()
        return _FROZEN_PARAMETER if parameter is None else parameter

    def get_table_optimizer(self) -> Any:
        """Returns the live optimizer of `embersync.torch` that holds the table, or None."""
        return None if self.table_optimizer_reference is None else self.table_optimizer_reference()

    def copy_with_gradients(self) -> "Binding":
        """Returns a shallow copy, which keeps the current gradients when this binding's are replaced."""
        duplicate = object.__new__(Binding)
        vars(duplicate).update(vars(self), gradients=list(self.gradients or ()))
        return duplicate

    def _bind_job(self, job: Job) -> None:
        super()._bind_job(job)
        self.is_distributed = not job._should_skip_collective() and job.size > 1

    def _set_table(self, table: Table | None) -> None:
        super()._set_table(table)
        self.direct_rule = None

    def prepare_load(self, checkpoint: CheckpointPreview) -> None:
        if not self.has_stepped and (optimizer := self.get_table_optimizer()) is not None:
            # A scheduler may have changed the settings with which the saved table was first stepped.
            optimizer._apply_group_settings(self)
        super().prepare_load(checkpoint)
        self.weights_version += 1
        self.direct_rule = self.pending_snapshot = None
        if self.name in (checkpoint.table_names or ()):
            # The next optimizer that steps continues from the loaded state.
            self.optimizer_token = None

    @property
    def can_set_init(self) -> bool:
        """Whether the table has neither been used nor been given weights."""
        return not self.is_declared and not self.has_assigned_weights

    def set_init(self, init: Init) -> None:
        self.settings = dataclasses.replace(self.settings, init=init)

    @property
    def fits_dense_tensor(self) -> bool:
        return self.rows is not None and 4 * self.rows * self.dim <= MAX_DENSE_BYTES

    def check_fits_dense_tensor(self, purpose: str, hint: str) -> None:
        """Raises an error with `hint` unless `purpose`, which needs all rows, is supported for this table."""
        if self.rows is None:
            raise NotImplementedError(f"{purpose} needs all rows, but table {self.name} is hashed: {hint}")
        if not self.fits_dense_tensor:
            raise FullError(
                f"{purpose} is limited to tables of {MAX_DENSE_BYTES} bytes,"
                f" but table {self.name} has {4 * self.rows * self.dim}: {hint}"
            )

    def pull_in_chunks(self, ids: Ids) -> Floats:
        """Returns the rows of `ids`, which may be far larger than a batch."""
        rows, chunk_size = np.empty((len(ids), self.dim), np.float32), self.job._max_ids_per_pull
        for start in range(0, len(ids), chunk_size):
            self.get_table().pull(ids[start : start + chunk_size], out=rows[start : start + chunk_size])
        return rows

    def pull_all(self) -> Tensor:
        """Returns every row of a ranged table."""
        if self._deferred_weights is not None:
            return self._deferred_weights.clone()
        return torch.from_numpy(self.pull_in_chunks(np.arange(self.rows or 0)))

    def assign_all(self, weights: Tensor, is_pretrained: bool | None = True) -> None:
        """Overwrites every row with rank 0's `weights`. Collective.

        `is_pretrained` also sets FTRL's state, so that an update keeps them. None does so only before the first step.
        Otherwise only the rows that differ are written, so that later steps of the others stay bit-identical.
        """
        if not self.is_connected:
            self._defer_weights(weights)
            return
        if self.job._should_skip_collective():
            return
        rows = to_host(torch.as_tensor(weights).float()) if self.job.rank == 0 else np.empty((0, self.dim), np.float32)
        if is_pretrained is None:
            is_new = not self.is_declared and self.resolve_name() not in self.job._loaded_tables
            is_pretrained = is_new or self.get_table().steps == 0
        # All ranks validate rank 0's weights, so that all of them raise or none does.
        header = [int(is_pretrained), int(np.isfinite(rows).all()), *rows.shape]
        is_pretrained, is_finite, *shape = self.job.broadcast(header).tolist()
        self._check_weights(is_finite, shape)
        table, ids = self.get_table(), np.arange(len(rows))
        if is_pretrained:
            table.assign_pretrained(ids, rows)
        else:
            self.assign_changed_rows(ids, rows)
        self.has_assigned_weights = True
        self.weights_version += 1
        # In asynchronous modes, `assign` has not made the other ranks wait for rank 0.
        self.job.barrier()

    def assign_changed_rows(self, ids: Ids, rows: Floats) -> int:
        """Assigns those of `rows` that differ from the table's, and returns their number. Collective."""
        is_changed = (self.pull_in_chunks(ids).view(np.int32) != rows.view(np.int32)).any(axis=1)
        self.get_table().assign(ids[is_changed], rows[is_changed])
        return int(is_changed.sum())

    def _defer_weights(self, weights: Tensor) -> None:
        copy = torch.as_tensor(weights).detach().to("cpu", torch.float32, copy=True)
        self._check_weights(bool(copy.isfinite().all()), list(copy.shape))
        if self._deferred_weights is None:
            call_when_connected(None, self._assign_deferred_weights)
        self._deferred_weights, self.has_assigned_weights = copy, True
        self.weights_version += 1

    def _assign_deferred_weights(self, job: Job) -> None:
        weights, self._deferred_weights = self._deferred_weights, None
        # The table of a module that has since been freed would take the name of a newer module's table.
        if weights is not None and not (job._is_local and self.parameter is _FROZEN_PARAMETER):
            self.assign_all(weights)

    def _check_weights(self, is_finite: bool, shape: list[int]) -> None:
        if shape != [self.rows, self.dim]:
            raise InvalidError(f"table {self.name} has the shape {(self.rows, self.dim)}, not {tuple(shape)}")
        if not is_finite:
            raise NotFiniteError(f"table {self.name}: a weight is not finite")

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles or copies the parameter, whose result has a new binding."""
        return getattr, (self.parameter, "owner")
