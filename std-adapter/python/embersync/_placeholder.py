"""The job of a process that imports its parent's script again, as DataLoader workers do under spawn and forkserver.

The parent holds the rank, so the child cannot join. The script's top level can still declare tables and build modules
and optimizers, which has no effect. Every call that would return the job's data raises `ClosedError`.
"""

import multiprocessing
from collections.abc import Iterable
from os import PathLike
from typing import Any, NoReturn, cast

from . import _native
from ._cache import Cache, HasTable
from ._errors import ClosedError
from ._job import Job
from ._native import Table
from ._table_owner import IncompatibleTables


def is_importing_parent_script() -> bool:
    """Whether `multiprocessing` is importing the parent's modules into this process."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def _raise_closed_error() -> NoReturn:
    raise ClosedError(
        "the job belongs to the parent process: a child that imports the script again, such as a DataLoader worker,"
        ' cannot use it. Move this call under `if __name__ == "__main__":`, or out of the dataset'
    )


def _skip_call(*args: object, **kwargs: object) -> None:
    """Ignores a call that the parent has made too. After the import, raises `ClosedError`."""
    if not is_importing_parent_script():
        _raise_closed_error()


class _Placeholder:
    """Replaces a native object. It has only the given `attributes`, and any other raises `ClosedError`."""

    def __init__(self, **attributes: object) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _raise_closed_error()

    def __len__(self) -> NoReturn:
        _raise_closed_error()

    def __bool__(self) -> bool:
        return True


def _create_table(name: str, dim: int, rows: int | None, *settings: object) -> _Placeholder:
    _skip_call()
    writes = dict.fromkeys(["set_optimizer", "assign", "assign_pretrained", "assign_with_state", "remove"], _skip_call)
    return _Placeholder(name=name, dim=dim, rows=rows, **writes)


class PlaceholderJob(Job):
    """Has the parent's `rank` and `worker_count`, where the launcher or the arguments of `connect` state them."""

    def __init__(self, rank: int | None, worker_count: int | None) -> None:
        attributes: dict[str, Any] = {"table": _create_table, "check_process": lambda: None}
        attributes |= dict.fromkeys(["barrier", "drop_table", "finish", "fail", "set_max_checkpoints"], _skip_call)
        attributes |= {name: value for name, value in [("rank", rank), ("workers", worker_count)] if value is not None}
        super().__init__(cast(_native.Job, _Placeholder(**attributes)))

    def _should_skip_collective(self) -> bool:
        _skip_call()
        return True

    def cache(self, tables: Iterable[Table | HasTable], rows: int, *, lookahead: int = 4, host_rows: int = 0) -> Cache:
        _skip_call()
        return Cache(cast(_native.Cache, _Placeholder()), lookahead)

    def load_weights(self, folder: str | PathLike[str], *, strict: bool = True) -> IncompatibleTables:
        _skip_call()
        return IncompatibleTables([], [])

    def __repr__(self) -> str:
        return "<embersync.Job, a placeholder for the parent process's>"
