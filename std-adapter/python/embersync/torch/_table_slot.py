"""The lifetime of a module's table: its name, its declaration on first use, and its release."""

import dataclasses
import functools
import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from .. import ClosedError, Error, FullError, InvalidError, Job, MismatchError, Table, _native, connect
from .._connect import call_when_connected, get_deferred_table_names
from .._settings import Init
from .._table_owner import FIELD_SIZES_SUFFIX, CheckpointPreview
from ._field_sizes import check_field_sizes, read_field_sizes, write_field_sizes
from ._naming import find_numbered_name, find_root, generate_path_names
from ._ranks import check_same_on_all_ranks
from ._storage import DeviceStorage, create_device_storage, place_table


@dataclasses.dataclass(frozen=True)
class TableSettings:
    """The settings of a module's table."""

    rows: int | None
    dim: int
    padding_idx: int | None
    init: Init
    seed: int
    field_sizes: tuple[int, ...] | None = None
    #: The result of `parse_storage`.
    storage: str = "cpu"
    #: Those of `min_count`, `ttl_steps` and `max_rows` that differ from their defaults.
    lifecycle: dict[str, Any] = dataclasses.field(default_factory=dict)


class TableSlot:
    """Holds one module's table.

    The table is declared on first use, so that `torch.nn.init` can set its initializer, and so that the module has a
    path to name it by. Until then an unnamed table reserves a name `embedding-N`.
    """

    def __init__(self, job: Job | None, name: str | None, path: str | None, settings: TableSettings) -> None:
        """With `job=None`, the table belongs to the job that `connect` starts later.

        The table is called `name`, or else by `path`, or else by the path of `module_reference`.
        """
        self.settings, self.rows, self.dim = settings, settings.rows, settings.dim
        self.padding_idx, self.is_on_device = settings.padding_idx, settings.storage != "cpu"
        self._storage_device: torch.device | None = None
        self.device_storage: DeviceStorage | None = None
        reserved_names = get_deferred_table_names() if job is None else job._table_owners
        self.name = find_numbered_name(reserved_names, len(reserved_names)) if name is None else name
        self.path, self.has_final_name = path, name is not None
        self._numbered_name = self.name if name is None else None
        # The name that a loaded `state_dict` without tables has for this table, until `job.load` loads it.
        self._saved_name: str | None = None
        self.module_reference: weakref.ref[nn.Module] | None = None
        # The position of this table among those that were built for its job.
        self._serial_number = len(reserved_names)
        # The seed of torch's generator, and the index of this table's seed among those drawn after it.
        self._generator_seed, self._seed_index = torch.initial_seed(), 0
        self.is_connected = self._is_dropped = self._has_survived_collection = False
        self._table: Table | None = None
        self._finalizer: weakref.finalize[[weakref.ref[Job], str], TableSlot] | None = None
        if job is None:
            if self.name in reserved_names:
                self._raise_duplicate_name()
            get_deferred_table_names().add(self.name)
        call_when_connected(job, self._bind_job)

    def _bind_job(self, job: Job) -> None:
        """Reserves the table's name in `job`, and adopts rank 0's seed. Collective."""
        check_same_on_all_ranks(
            job,
            "a table's name, rows, width, padding, fields and lifecycle",
            [self.name, self.rows, self.dim, self.padding_idx, self.settings.field_sizes, self.settings.lifecycle],
        )
        self.job, self.is_connected = job, True
        self._serial_number = next(job._table_serial_numbers)
        self._reserve_name()
        if not job._should_skip_collective():
            seed_indices, seed = job._table_seed_indices.setdefault(self._generator_seed, {}), self.settings.seed
            seed_index = seed_indices.setdefault(seed, len(seed_indices))
            seed, self._seed_index = job.broadcast(np.array([seed, seed_index], np.uint64)).tolist()
            self.settings = dataclasses.replace(self.settings, seed=seed)

    @functools.cached_property
    def job(self) -> Job:
        """The table's job. This body runs only for a module that was built before the job started."""
        if torch.utils.data.get_worker_info() is not None:
            raise ClosedError(f"table {self.name} belongs to the parent process: a DataLoader worker cannot use it")
        job = connect()
        if not self.is_connected:
            raise ClosedError(f"the job of table {self.name} failed when it started")
        return job

    def _reserve_name(self) -> None:
        owners = self.job._table_owners
        if owners.get(self.name, self) is not self:
            gc.collect()
        if owners.setdefault(self.name, self) is not self:
            self._raise_duplicate_name()

    def _raise_duplicate_name(self) -> NoReturn:
        raise InvalidError(
            f"a module already has the table {self.name}: use that module again to share its rows,"
            f" or free the table with job.drop_table({self.name!r})"
        )

    def _change_name(self, name: str) -> None:
        if self.job._table_owners.get(self.name) is self:
            del self.job._table_owners[self.name]
        self.name = name
        self._reserve_name()

    def find_root(self) -> tuple[nn.Module | None, str]:
        """Returns the outermost module that contains this table's module, or None, and the path between them."""
        module = None if self.module_reference is None else self.module_reference()
        return (None, "") if module is None else find_root(module)

    def get_path_for_copy(self) -> str:
        """Returns the path by which a copy of this table is named, or an empty string for a numbered name."""
        return self.name if self._numbered_name is None else self.path or self.find_root()[1]

    def resolve_name(self) -> str:
        """Returns the table's name, which no longer changes with the module's path."""
        job = self.job
        if self.has_final_name:
            return self.name
        root, path = self.find_root()
        self.path = self.path or path
        if self.path:
            self._change_name(self._find_path_name(self.path))
        if self.name not in job._loaded_tables and self._can_use_numbered_name(job._loaded_tables):
            self._change_name(self._numbered_name or "")
        # The name is an input of the initial values. This seed makes them depend on the table's index instead.
        index = self._find_index_in(root) if self.path else self._seed_index
        seed = _native.convert_seed(self.settings.seed, f"embedding-{index}", self.name)
        self.settings, self.has_final_name = dataclasses.replace(self.settings, seed=seed), True
        return self.name

    def _find_index_in(self, root: nn.Module | None) -> int:
        """Returns how many tables were built between the first table of `root` and this one."""
        slots = (vars(module).get("_binding") for module in (() if root is None else root.modules()))
        first_slot = next((slot for slot in slots if isinstance(slot, TableSlot)), self)
        return abs(self._serial_number - first_slot._serial_number)

    def _find_path_name(self, path: str) -> str:
        """Returns the first name for `path` that no other live module has."""
        owners = self.job._table_owners
        for name in generate_path_names(path):
            if (owner := owners.get(name, self)) is self:
                break
            if self.job._is_local and not getattr(owner, "_has_survived_collection", True):
                # The other module may be in an unreachable cycle, as in a sweep's previous trial.
                gc.collect()
                for slot in owners.values():
                    vars(slot)["_has_survived_collection"] = slot is not self
                return self._find_path_name(path)
        return name

    def _can_use_numbered_name(self, saved_names: set[str] | list[str]) -> bool:
        """Whether `saved_names` has this table as `embedding-N`, as when it was saved outside a model."""
        name = self._numbered_name
        return name is not None and name in saved_names and self.job._table_owners.get(name, self) is self

    @contextmanager
    def release_name_on_error(self) -> Iterator[None]:
        """Releases the table's name if the block raises before the table is declared, so that saves still work."""
        try:
            yield
        except Exception:
            if self._table is None and self.is_connected and self.job._table_owners.get(self.name) is self:
                del self.job._table_owners[self.name]
            raise

    @property
    def is_declared(self) -> bool:
        return self._table is not None

    def get_table(self) -> Table:
        """Returns the table. With a padding row, the first call is collective."""
        return self._declare_table() if self._table is None else self._table

    def _declare_table(self) -> Table:
        job = self.job
        # Connecting has declared the table if it had deferred weights.
        if self._table is not None:
            return self._table
        if self._is_dropped:
            raise ClosedError(f"table {self.name} was dropped")
        self.resolve_name()
        self._reserve_name()
        with self.release_name_on_error():
            module = None if self.module_reference is None else self.module_reference()
            self._storage_device = place_table(job, self.name, self.settings.storage, module)
            table = self._open_loaded_table(self.name) if self.name in job._loaded_tables else self._create_table()
        self._set_table(table)
        return table

    def _create_table(self) -> Table:
        settings = self.settings
        create_table = functools.partial(
            self.job.table, self.name, self.dim, self.rows, init=settings.init, seed=settings.seed, **settings.lifecycle
        )
        try:
            table = create_table()
        except FullError:
            # Modules in unreachable cycles may hold the memory.
            gc.collect()
            table = create_table()
        if self.padding_idx is not None:
            table.assign([self.padding_idx], np.zeros((1, self.dim), np.float32))
        return table

    def _open_loaded_table(self, name: str) -> Table:
        table, field_sizes = self.job.open_table(name), self.settings.field_sizes
        if (table.rows, table.dim) != (self.rows, self.dim):
            raise MismatchError(
                f"table {name} was loaded with rows={table.rows} and dim={table.dim},"
                f" expected rows={self.rows} and dim={self.dim}"
            )
        if field_sizes is not None and name + FIELD_SIZES_SUFFIX in self.job._loaded_tables:
            check_field_sizes(name, field_sizes, read_field_sizes(self.job.open_table(name + FIELD_SIZES_SUFFIX)))
        return table

    def _set_table(self, table: Table | None) -> None:
        """Sets this slot's `table`. In a single-process job, a finalizer drops `table` when the slot is freed."""
        if self._finalizer is not None:
            self._finalizer.detach()
        self._table = table
        self.device_storage = None if table is None else create_device_storage(self.job, table, self._storage_device)
        if table is not None and self.job._is_local:
            self._finalizer = weakref.finalize(self, _drop_table, weakref.ref(self.job), self.name)
            self._finalizer.atexit = False

    def recreate_table(self, name: str) -> Table:
        """Replaces the table with one called `name`, which has the same weights and no optimizer. Collective."""
        job, table = self.job, self.get_table()
        snapshot = job._native.snapshot(table) if job.rank == 0 else np.empty(0, np.uint8)
        job._drop_native_table(self.name)
        self._set_table(None)
        self._change_name(name)
        table = self.get_table()
        job._native.restore(table, snapshot, True)
        return table

    def switch_to_loaded_table(self, name: str) -> None:
        """Switches to the loaded table `name`. If another module of this model owns `name`, the two swap tables."""
        current_name, other = self.resolve_name(), self.job._table_owners.get(name)
        self._saved_name = None if name in self.job._loaded_tables else name
        if name == current_name or name not in self.job._loaded_tables:
            return
        switches = [(self, name, self._open_loaded_table(name))]
        if isinstance(other, TableSlot):
            if other.find_root()[0] is not self.find_root()[0] or current_name not in self.job._loaded_tables:
                raise MismatchError(
                    f"the module of table {current_name} was saved with table {name}, which another model has now:"
                    " give the models distinct names, with name= or convert(prefix=)"
                )
            switches.append((other, current_name, other._open_loaded_table(current_name)))
        for slot, _, _ in switches:
            self.job._table_owners.pop(slot.name, None)
        for slot, new_name, table in switches:
            slot._change_name(new_name)
            slot.has_final_name = True
            slot._set_table(table)

    def prepare_save(self) -> None:
        self.get_table()
        if self.settings.field_sizes is not None:
            write_field_sizes(self.job, self.name, self.settings.field_sizes)

    def prepare_load(self, checkpoint: CheckpointPreview) -> None:
        saved_names = checkpoint.table_names or []
        self.get_table()
        saved_name, self._saved_name = self._saved_name, None
        if saved_name is not None and saved_name in saved_names and saved_name not in self.job._table_owners:
            self.recreate_table(saved_name)
        elif self.name not in saved_names and self._can_use_numbered_name(saved_names):
            self.recreate_table(self._numbered_name or "")
        if self.settings.field_sizes is not None:
            sizes_name = self.name + FIELD_SIZES_SUFFIX
            saved_sizes = checkpoint.read(lambda opened: read_field_sizes(opened.table(sizes_name)))
            if saved_sizes is not None:
                check_field_sizes(self.name, self.settings.field_sizes, saved_sizes)
            self.job._drop_native_table(sizes_name)

    def release_table(self) -> None:
        # A declared table's stale handle stays, and raises on any use.
        self._is_dropped = True
        if self._finalizer is not None:
            self._finalizer.detach()


def _drop_table(job_reference: "weakref.ref[Job]", name: str) -> None:
    # The job may have ended, or belong to the parent of this process. A cached table stays until the job ends.
    if (job := job_reference()) is not None:
        with suppress(Error):
            job.drop_table(name)
