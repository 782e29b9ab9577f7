"""Converts arguments to the arrays that the extension borrows."""

import json
import numbers
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._errors import OutOfRangeError

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Bytes = NDArray[np.uint8]
#: What an id without a row reads as: its initial values, or zeros.
Missing = Literal["init", "zeros"]

#: The size in bytes of a serialized dtype and shape. It fits NumPy's maximum number of dimensions.
HEADER_SIZE = 320


class Bags(NamedTuple):
    """The grouping of ids into bags, each of which is pooled into one row. An empty bag pools to zeros.

    Bag `b` has the ids at `offsets[b]:offsets[b + 1]`, so `offsets` runs from 0 to the number of ids.
    `weights` has a factor for each id's row.
    """

    offsets: ArrayLike
    weights: ArrayLike | None = None
    pooling: Literal["sum", "mean"] = "sum"


def to_integer_array(value: ArrayLike, name: str) -> NDArray[Any]:
    """Returns `value` as contiguous int64, or uint64 if it is unsigned. `name` is used in error messages."""
    array = np.asarray(value)
    if array.dtype.kind in "iu":
        return np.require(array, np.int64 if array.dtype.kind == "i" else np.uint64, ["C", "A", "E"])
    if array.size == 0:
        return np.empty(array.shape, np.int64)
    if array.dtype.kind != "O" and hasattr(value, "dtype"):
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    # NumPy would round a list that has both -1 and 2**63 to floats.
    bits = [_to_unsigned(item, name) for item in np.asarray(value, dtype=object).flat]
    return np.array(bits, np.uint64).reshape(array.shape)


def _to_unsigned(item: object, name: str) -> int:
    if not isinstance(item, numbers.Integral) or isinstance(item, bool):
        raise TypeError(f"{name} must be integers, not {type(item).__name__}")
    if not -(2**63) <= int(item) < 2**64:
        raise OutOfRangeError(f"{name} must fit in 64 bits, and {item} does not")
    return int(item) % 2**64


def to_float_array(value: ArrayLike, name: str) -> Floats:
    """Returns `value` as contiguous float32. `name` is used in error messages."""
    array = np.asarray(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be real numbers, not {array.dtype}")
    # The table rejects a value that overflows to infinity.
    with np.errstate(over="ignore"):
        return np.require(array, np.float32, ["C", "A", "E"])


def pack_array(value: ArrayLike) -> tuple[Bytes, Bytes]:
    """Serializes `value` as a header and a body."""
    array = np.asarray(value, order="C")
    if array.dtype.kind not in "biufcmMSU":
        raise TypeError(f"values must be numbers or strings, got dtype {array.dtype}")
    header = json.dumps([array.dtype.str, array.shape]).encode().ljust(HEADER_SIZE)
    return np.frombuffer(header, np.uint8), array.reshape(-1).view(np.uint8)


def unpack_array(header: Bytes, body: Bytes | None = None) -> NDArray[Any]:
    """Deserializes the output of `pack_array`. Without `body`, returns an uninitialized array."""
    dtype, shape = json.loads(header.tobytes())
    return np.ndarray(shape, dtype, body)
