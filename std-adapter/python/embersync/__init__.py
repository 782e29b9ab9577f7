"""A parameter server for models with large embedding tables.

This is the NumPy interface; `embersync.torch` has modules and optimizers for PyTorch.
"""

from ._arrays import Bags
from ._cache import Cache, CacheStats
from ._connect import connect, local_jobs
from ._errors import (
    ClosedError,
    CorruptError,
    DeniedError,
    Error,
    FullError,
    InvalidError,
    IoError,
    MismatchError,
    NotFiniteError,
    OutOfRangeError,
    PeerLostError,
    TimedOutError,
)
from ._hash_ids import hash_ids
from ._job import Job
from ._native import VERSION, Checkpoint, FrozenTable, Scheduler, Table, list_checkpoints, open
from ._settings import Adagrad, Adam, Constant, Ftrl, LazyAdam, Normal, RowwiseAdagrad, Sgd, Uniform
from ._table_owner import IncompatibleTables

__version__ = VERSION
__all__ = [
    "Adagrad",
    "Adam",
    "Bags",
    "Cache",
    "CacheStats",
    "Checkpoint",
    "ClosedError",
    "Constant",
    "CorruptError",
    "DeniedError",
    "Error",
    "FrozenTable",
    "Ftrl",
    "FullError",
    "IncompatibleTables",
    "InvalidError",
    "IoError",
    "Job",
    "LazyAdam",
    "MismatchError",
    "Normal",
    "NotFiniteError",
    "OutOfRangeError",
    "PeerLostError",
    "RowwiseAdagrad",
    "Scheduler",
    "Sgd",
    "Table",
    "TimedOutError",
    "Uniform",
    "connect",
    "hash_ids",
    "list_checkpoints",
    "local_jobs",
    "open",
]
