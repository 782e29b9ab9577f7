"""Hashes text to ids."""

import math
import numbers
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import OutOfRangeError


def hash_ids(strings: object, field: int = 0) -> NDArray[np.int64]:
    """Returns the id of each of `strings`, for a hashed table, as an array of the same shape.

    The hash is the one of `embersync train`, and never changes. Outer whitespace is ignored, `7`, `"7"` and `"7.0"`
    have one id, and a missing value (`None`, NaN or null) has the id of `""`.

    Args:
        strings: A list, a NumPy or Arrow array, or a pandas or Polars series, of `str`, `bytes` or numbers.
        field: The 0-based index of the feature. Equal strings of different fields have unrelated ids.
    """
    if not 0 <= field < 2**32:
        raise OutOfRangeError(f"field must be in the range 0 to 2**32 - 1, got {field}")
    # An Arrow array exists only if its caller imported pyarrow.
    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(strings, (arrow.Array, arrow.ChunkedArray)):
        chunks = strings.chunks if isinstance(strings, arrow.ChunkedArray) else [strings]
        ids = [_hash_arrow_array(arrow, chunk, field) for chunk in chunks if len(chunk) > 0]
        return np.concatenate([np.empty(0, np.uint64), *ids]).view(np.int64)
    # A series converts integers with missing values to floats, which round long ids.
    if not isinstance(strings, np.ndarray) and hasattr(strings, "to_list"):
        is_numpy_backed = isinstance(getattr(strings, "dtype", None), np.dtype)
        strings = np.asarray(strings) if is_numpy_backed else strings.to_list()
    # NumPy would convert a list of mixed types to one type.
    array = np.asarray(strings, dtype=None if hasattr(strings, "dtype") else object)
    return _hash_numpy_array(array, field).view(np.int64).reshape(array.shape)


def _hash_numpy_array(array: NDArray[Any], field: int) -> NDArray[np.uint64]:
    values, kind = array.ravel(), array.dtype.kind
    if kind in "iu":
        integers = np.require(values, np.int64 if kind == "i" else np.uint64, ["C", "A"])
        return _native.hash_integers(integers.view(np.uint64), kind == "i", field)
    if kind == "S" and array.itemsize > 0:
        return _native.hash_padded_bytes(values.view(np.uint8), array.itemsize, field)
    if kind == "U" and array.itemsize > 0:
        code_points = np.require(values, array.dtype.newbyteorder("="), ["C", "A"]).view(np.uint32)
        return _native.hash_padded_text(code_points, array.itemsize // 4, field)
    if kind not in "fOSTU":
        raise TypeError(f"strings must be text or numbers, not {array.dtype}")
    # `tolist` would widen a float32, which changes its text.
    return _native.hash_objects(list(values) if kind == "f" else values.tolist(), field, _encode_item)


def _hash_arrow_array(arrow: Any, array: Any, field: int) -> NDArray[np.uint64]:
    types = arrow.types
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if types.is_floating(array.type):
        return _hash_numpy_array(array.to_numpy(zero_copy_only=False), field)
    if types.is_integer(array.type) or types.is_null(array.type):
        array = array.cast(arrow.large_string())
    if not any(name in str(array.type) for name in ("string", "binary")) or types.is_nested(array.type):
        raise TypeError(f"strings must be text or numbers, not {array.type}")
    array = array.cast(arrow.large_binary())
    if array.null_count > 0:
        array = array.fill_null(b"")
    _, offset_buffer, text_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, 8 * array.offset)
    text = np.frombuffer(text_buffer or b"", np.uint8)
    return _native.hash_slices(text, np.require(offsets, requirements=["A"]), field)


def _encode_item(item: object) -> bytes:
    """Returns the token of an item that is not a `str`."""
    if isinstance(item, bytes):
        return item
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return str(int(item)).encode()
    if isinstance(item, (float, np.floating)):
        if item.is_integer():
            return str(int(item)).encode()
        return b"" if math.isnan(item) else str(item).encode()
    if item is None or type(item).__name__ == "NAType":
        return b""
    raise TypeError(f"strings must be text or numbers, not {type(item).__name__}")
