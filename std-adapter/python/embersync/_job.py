"""A worker's handle to its job."""

import gc
import itertools
import weakref
from collections.abc import Iterable, MutableMapping
from os import PathLike
from types import TracebackType
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._arrays import HEADER_SIZE, Bags, Floats, Missing, pack_array, unpack_array
from ._cache import Cache, HasTable, get_table
from ._errors import InvalidError, MismatchError
from ._native import Table
from ._settings import Constant, Init, Optimizer
from ._table_owner import FIELD_SIZES_SUFFIX, CheckpointPreview, IncompatibleTables, TableOwner

_ZEROS = Constant(0.0)


def is_successful_exit(exception: BaseException | None) -> bool:
    """Whether a program that ends with `exception` exits with status 0."""
    if isinstance(exception, SystemExit):
        return exception.code is None or (isinstance(exception.code, int) and exception.code == 0)
    return exception is None


class Job:
    """One worker's handle to a job, from `embersync.connect`.

    As a context manager it finishes the job, or fails it for all workers if the block raises. Calls from several
    threads are serialized. Every worker must make the collective calls, in the same order.
    """

    def __init__(self, native: _native.Job, *, is_private: bool = False, is_local: bool = False) -> None:
        self._native = native
        # Whether it comes from `local_jobs`, and so is intentionally independent of other processes.
        self._is_private = is_private
        self._has_ended = False
        # Whether it has one worker and no other process. Only then can garbage collection free a module's table.
        self._is_local = is_local
        # The modules' claims on tables, by name.
        self._table_owners: MutableMapping[str, TableOwner] = weakref.WeakValueDictionary() if is_local else {}
        self._table_serial_numbers = itertools.count()
        # For each seed of torch's generator, the index of each table seed that was drawn after it.
        self._table_seed_indices: dict[int, dict[int, int]] = {}
        # The names of loaded tables, which a front end opens without declaring them.
        self._loaded_tables: set[str] = set()
        # Whether a module has placed a table on a GPU.
        self._has_device_tables = False
        # The chunk size for reading a whole table. Workers keep the buffers of their largest call, and a chunk must
        # fit in the cache.
        self._max_ids_per_pull = 1 << 16

    @property
    def rank(self) -> int:
        """This worker's rank, counted from 0."""
        return self._native.rank

    @property
    def size(self) -> int:
        """The number of workers in the job."""
        return self._native.workers

    def table(
        self,
        name: str,
        dim: int,
        rows: int | None = None,
        *,
        optimizer: Optimizer | None = None,
        init: Init = _ZEROS,
        seed: int = 0,
        min_count: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
    ) -> Table:
        """Creates the table `name`, or joins it if it exists with the same settings.

        Its ids are `range(rows)`, or with `rows=None` any 64-bit integers. Only then can it have these settings:

        - `min_count`: an id gets a row once it has had a gradient in this many steps. Until then it reads as zeros.
        - `ttl_steps`: a row is removed after this many steps of the table without a gradient or assignment.
        - `max_rows`: rows beyond this number are removed, least recently updated first.
        """
        for parameter, value in (("dim", dim), ("rows", rows or 0), ("seed", seed)):
            if not 0 <= value < 2**64:
                raise InvalidError(f"table {name}: {parameter} must be in range(2**64), got {value}")
        for parameter, limit, bits in (
            ("min_count", min_count, 16),
            ("ttl_steps", ttl_steps, 64),
            ("max_rows", max_rows, 64),
        ):
            if limit is not None and not 1 <= limit < 2**bits:
                raise InvalidError(f"table {name}: {parameter} must be in range(1, 2**{bits}), got {limit}")
        return self._native.table(name, dim, rows, init, seed, optimizer, (min_count, ttl_steps, max_rows))

    def open_table(self, name: str) -> Table:
        """Joins the existing table `name`, whatever its settings. Set its `lr` before pushing."""
        return self._native.open_table(name)

    def drop_table(self, table: Table | HasTable | str) -> None:
        """Removes `table`, or the table of that module or name, and frees its memory. Collective in every mode.

        The name can then be declared again, with any settings. It does nothing if the job has no table of that name.

        Raises:
            ClosedError: The handle `table` was dropped already. Every call on such a handle raises it.
            InvalidError: The table is cached.
        """
        if not isinstance(table, str):
            # This raises for a stale handle, whose name may belong to a new table.
            _ = (table := get_table(table)).rows
        name = table if isinstance(table, str) else table.name
        self._drop_native_table(name)
        if (owner := self._table_owners.pop(name, None)) is not None:
            owner.release_table()

    def _drop_native_table(self, name: str) -> None:
        """Drops the table `name` and its field sizes. A module keeps its claim on the name."""
        for table_name in (name, name + FIELD_SIZES_SUFFIX):
            self._native.drop_table(table_name)
            self._loaded_tables.discard(table_name)

    def pull(
        self, *pulls: tuple[Table, ArrayLike] | tuple[Table, ArrayLike, Bags | None], missing: Missing = "init"
    ) -> list[Floats]:
        """Returns `table.pull(ids)` or `table.pull(ids, bags)` for each of `pulls`, in one round trip.

        A table can appear only once. `missing` is as for `Table.pull`.
        """
        parts = [(pull[0], pull[1], pull[2] if len(pull) > 2 else None, None) for pull in pulls]
        return self._native.pull(parts, missing)

    def step(self) -> None:
        """Commits the gradients pushed since the last step, with the current learning rates."""
        self._native.step()

    def cache(self, tables: Iterable[Table | HasTable], rows: int, *, lookahead: int = 4, host_rows: int = 0) -> Cache:
        """Moves `tables`, or those of modules, into the workers' caches. Collective; attach optimizers first.

        Each worker keeps `rows` rows of each table in its fast tier and `host_rows` in its host tier, and prefetches
        `lookahead` batches.
        """
        tables = list(tables)
        for holder in tables:
            if not isinstance(holder, Table):
                holder._attach_optimizer()
        native = self._native.cache([get_table(holder) for holder in tables], rows, lookahead, host_rows)
        self._max_ids_per_pull = min(self._max_ids_per_pull, rows)
        return Cache(native, lookahead)

    def barrier(self) -> None:
        """Waits until all workers have arrived."""
        self._native.barrier()

    def all_reduce(self, values: ArrayLike, op: Literal["sum", "mean", "max"] = "sum") -> NDArray[Any]:
        """Returns the reduction of all workers' `values` by `op`, computed in rank order. Collective."""
        array = np.asarray(values).copy()
        if op == "mean" and array.dtype.kind in "iu":
            array = array.astype(np.float64)
        self._native.all_reduce(array, op)
        return array

    def broadcast(self, values: ArrayLike | None, root: int = 0) -> NDArray[Any]:
        """Returns the `values` of rank `root`, with their dtype and shape; other ranks' are ignored. Collective."""
        is_root = self.rank == root
        array = np.array(values if is_root else 0, order="C")
        header = pack_array(array)[0].copy()
        self._native.broadcast(header, root)
        array = array if is_root else unpack_array(header)
        self._native.broadcast(pack_array(array)[1], root)
        return array

    def all_gather(self, values: ArrayLike) -> list[NDArray[Any]]:
        """Returns all workers' `values` by rank, each with its dtype and shape. Collective."""
        parts = self._native.all_gather(np.concatenate(pack_array(values)))
        return [unpack_array(part[:HEADER_SIZE], part[HEADER_SIZE:]) for part in parts]

    def save(self, folder: str | PathLike[str], own: bytes = b"") -> None:
        """Saves all tables and each rank's `own` bytes as a new checkpoint in rank 0's `folder`. Collective.

        It prunes this run's older checkpoints (see `set_max_checkpoints`), and keeps those of other runs.
        """
        for owner in list(self._table_owners.values()):
            owner.prepare_save()
        self._native.save(folder, own)

    def set_max_checkpoints(self, count: int) -> None:
        """Sets how many of this run's newest checkpoints `save` keeps; 2 by default. Only rank 0's `count` is used."""
        if count < 1:
            raise InvalidError(f"max_checkpoints must be >= 1, got {count}")
        self._native.set_max_checkpoints(count)

    def load(self, folder: str | PathLike[str], *, strict: bool = True) -> list[bytes]:
        """Replaces all tables with the saved ones, and returns the bytes that each rank saved. Collective.

        With `strict=False` it loads only the tables that both the job and the checkpoint have, and of a ranged table
        that has grown only the weights. So a model can gain, lose or grow a table and keep the others' optimizer state.

        Raises:
            MismatchError: A table has other settings than the saved one, or `strict` is set and it was not saved.
        """
        saved_names = self._prepare_load(folder).table_names
        rank_data = self._native.load(folder, strict)
        names = set(self._native.table_names())
        self._loaded_tables.update(names if strict else names.intersection(saved_names or ()))
        return rank_data

    def resume(self, folder: str | PathLike[str], *, strict: bool = True) -> list[bytes] | None:
        """Locks `folder` for this job's saves, and returns `load(folder)`, or None without a checkpoint. Collective."""
        return self.load(folder, strict=strict) if self._native.claim(folder) else None

    def load_weights(self, folder: str | PathLike[str], *, strict: bool = True) -> IncompatibleTables:
        """Loads only the weights from the checkpoint in `folder`, and resets the optimizer state. Collective.

        Returns the names of the job's tables that the checkpoint lacks, and of the saved tables that the job lacked,
        which it creates.

        Raises:
            MismatchError: `strict` is set, and the checkpoint lacks a table of the job. No table has changed.
        """
        saved_names = self._prepare_load(folder).table_names
        names = self._list_table_names()
        missing = [name for name in names if name not in (names if saved_names is None else saved_names)]
        unexpected = [name for name in saved_names or () if name not in names and not name.endswith(FIELD_SIZES_SUFFIX)]
        if strict and missing:
            raise MismatchError(
                f"the checkpoint does not have the tables {missing}, and the job does not have its tables {unexpected}:"
                " pass strict=False to keep the current weights of the former"
            )
        self._native.load_weights(folder)
        self._loaded_tables.update(saved_names or ())
        return IncompatibleTables(missing, unexpected)

    def _prepare_load(self, directory: str | PathLike[str]) -> CheckpointPreview:
        checkpoint = CheckpointPreview(directory, self.rank, self.broadcast)
        if self._is_local and set(self._table_owners).difference(checkpoint.table_names or ()):
            # The tables of modules in unreachable cycles would count as missing.
            gc.collect()
        for owner in list(self._table_owners.values()):
            owner.prepare_load(checkpoint)
        return checkpoint

    def _list_table_names(self) -> list[str]:
        """Returns the names of the tables that all ranks have declared by now. Collective."""
        self.barrier()
        names = self._native.table_names()
        # No rank declares another table before all have listed them.
        self.barrier()
        return sorted(name for name in names if not name.endswith(FIELD_SIZES_SUFFIX))

    def finish(self) -> None:
        """Waits until this worker's steps are applied, leaves the job, frees its tables and raises any deferred error.

        A worker that hosts a shard waits here until all workers have finished.
        """
        self._has_ended = True
        self._native.finish()

    def fail(self, cause: str) -> None:
        """Fails the job for every worker with the message `cause`, unless this worker has finished."""
        self._has_ended = True
        self._native.fail(cause)

    def _should_skip_collective(self) -> bool:
        """Whether this is a `PlaceholderJob`, for which a front end skips the collectives that build a model."""
        return False

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._has_ended:
            return
        if is_successful_exit(error):
            self.finish()
        else:
            self.fail(repr(error))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a job cannot be pickled or copied: each worker calls embersync.connect()")

    def __repr__(self) -> str:
        return f"<embersync.Job, rank {self.rank} of {self.size}>"
