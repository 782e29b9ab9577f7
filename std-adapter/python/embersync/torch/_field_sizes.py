"""The field sizes of a `FieldEmbedding` in a checkpoint, which stores them as a small table beside its rows."""

from collections.abc import Sequence

import numpy as np

from .. import FrozenTable, Job, MismatchError, Table
from .._table_owner import FIELD_SIZES_SUFFIX

# A size is stored as two float32 digits in this base.
_BASE = 1 << 24


def write_field_sizes(job: Job, table_name: str, sizes: Sequence[int]) -> None:
    """Stores `sizes` in the job, for its next save. Collective."""
    digits = np.stack(np.divmod(np.array(sizes, np.int64), _BASE), axis=1)
    job.table(table_name + FIELD_SIZES_SUFFIX, 2).assign(np.arange(len(sizes)), digits)


def read_field_sizes(table: Table | FrozenTable) -> list[int]:
    """Returns the sizes that `write_field_sizes` stored in `table`."""
    return [int(high) * _BASE + int(low) for high, low in table.pull(np.arange(len(table)))]


def check_field_sizes(table_name: str, sizes: tuple[int, ...], saved_sizes: Sequence[int]) -> None:
    if tuple(saved_sizes) != sizes:
        raise MismatchError(f"table {table_name} has fields of {sizes} rows, not of {tuple(saved_sizes)}")
