"""The interface through which a job notifies a front end's modules of saves, loads and drops."""

import json
from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from typing import Any, NamedTuple, Protocol

from numpy.typing import ArrayLike, NDArray

from . import _native
from ._errors import Error

#: The suffix of the table that stores the field sizes of the table with the rest of its name.
FIELD_SIZES_SUFFIX = "#fields"


class IncompatibleTables(NamedTuple):
    """The result of `Job.load_weights`."""

    #: The names of the job's tables that the checkpoint does not have.
    missing: list[str]
    #: The names of the checkpoint's tables that the job did not have.
    unexpected: list[str]


class CheckpointPreview:
    """Gives all ranks information about a checkpoint that only rank 0 can open. Its methods are collective."""

    def __init__(
        self, directory: str | PathLike[str], rank: int, broadcast: Callable[[ArrayLike], NDArray[Any]]
    ) -> None:
        self._directory, self._rank, self._broadcast = directory, rank, broadcast
        self.table_names: list[str] | None = self.read(lambda checkpoint: checkpoint.tables)

    def read(self, read_values: Callable[[_native.Checkpoint], list[Any]]) -> list[Any] | None:
        """Returns `read_values(checkpoint)`, or None if that fails. The load that follows reports the cause."""
        values = None
        if self._rank == 0:
            with suppress(Error):
                values = read_values(_native.open(self._directory))
        return json.loads(str(self._broadcast(json.dumps(values))))


class TableOwner(Protocol):
    """A module's claim on a table, which it declares on first use."""

    def prepare_save(self) -> None:
        """Declares the table. Collective."""

    def prepare_load(self, checkpoint: CheckpointPreview) -> None:
        """Declares the table, and raises if `checkpoint` does not match the module. Collective."""

    def release_table(self) -> None:
        """Records that the table was dropped."""
