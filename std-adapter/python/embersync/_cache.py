"""The look-ahead cache, which wraps any iterable of batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from numpy.typing import ArrayLike

from . import _native
from ._native import Table

Batch = TypeVar("Batch")


class HasTable(Protocol):
    """A module of `embersync.torch`."""

    @property
    def table(self) -> Table: ...

    def _attach_optimizer(self) -> None: ...

    def _to_table_ids(self, ids: ArrayLike) -> ArrayLike: ...


def get_table(table_or_module: Table | HasTable) -> Table:
    return table_or_module if isinstance(table_or_module, Table) else table_or_module.table


@dataclass(frozen=True)
class CacheStats:
    """Cumulative counters for the rows that one worker owns."""

    fast_hits: int
    host_hits: int
    misses: int
    evictions: int
    bytes_fetched: int
    bytes_written: int
    pinned_slots: int
    hit_rate: float
    seconds_waited: float


class Cache:
    """One worker's handle to its job's cache, from `Job.cache`. The cache changes no result."""

    def __init__(self, native: _native.Cache, lookahead: int) -> None:
        self._native, self._lookahead = native, lookahead

    def ahead(self, batches: Iterable[Batch], ids: Callable[[Batch], Mapping[Any, ArrayLike]]) -> Iterator[Batch]:
        """Yields `batches`, and prefetches the rows of the next ones. `ids(batch)` maps tables or modules to ids.

        A batch's rows stay pinned until the next batch is requested. Batches must not share a buffer.
        """
        prefetched: deque[tuple[Batch, _native.PrefetchGuard]] = deque()

        def yield_batches(remaining_count: int) -> Iterator[Batch]:
            while len(prefetched) > remaining_count:
                yield prefetched[0][0]
                prefetched.popleft()[1].release()

        try:
            for batch in batches:
                parts = [
                    (table_or_module, table_ids)
                    if isinstance(table_or_module, Table)
                    else (table_or_module.table, table_or_module._to_table_ids(table_ids))
                    for table_or_module, table_ids in ids(batch).items()
                ]
                prefetched.append((batch, self._native.announce(parts)))
                yield from yield_batches(self._lookahead)
            yield from yield_batches(0)
        finally:
            for _, guard in prefetched:
                guard.release()

    def stats(self) -> CacheStats:
        """Returns the current counters."""
        counters, hit_rate, seconds_waited = self._native.stats()
        return CacheStats(**counters, hit_rate=hit_rate, seconds_waited=seconds_waited)

    def flush(self) -> None:
        """Writes all dirty rows back to the servers. `Job.save` does that too."""
        self._native.flush()

    def finish(self) -> None:
        """Returns the tables to the servers, as `Job.finish` does. Collective."""
        self._native.finish()
