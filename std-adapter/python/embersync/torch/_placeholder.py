"""Tensors that represent a table's weights or gradient in torch functions.

A placeholder has no elements for autograd and DistributedDataParallel, but reports the table's shape to Python. A
function that needs its values runs on a dense copy, and an in-place change of that copy is written back.
"""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ._binding import Binding
from ._eager import disable_compile
from ._private import disable_torch_function, get_version, is_called_by_compiler

# Operations that depend only on the shape and dtype.
_SHAPE_OPERATIONS = {
    *("__len__", "dtype", "element_size", "itemsize", "nbytes", "nelement", "numel", "shape", "size", "stride"),
}
# Operations delegated to the empty tensor, as are all `is_` and `new_` methods and all attributes not listed below.
_METADATA_OPERATIONS = {
    *("__dir__", "_has_compatible_shallow_copy_type", "_is_view", "backward", "data_ptr", "detach_", "dim"),
    *("get_device", "ndimension", "requires_grad_", "retain_grad"),
    *("share_memory_", "storage", "storage_offset", "untyped_storage"),
}
_VALUE_ATTRIBUTES = {"H", "T", "data", "imag", "mH", "mT", "real"}
_CAST_OPERATIONS = {"bfloat16", "contiguous", "cpu", "cuda", "double", "float", "half", "to"}
_FILL_OPERATIONS = {"full_like", "ones_like", "zeros_like"}

Function = Callable[..., Any]
Arguments = tuple[Any, ...]


def get_operation_name(function: Function) -> str:
    """Returns the name of `function`. For an attribute's getter it is `NAME`, and for its setter `set NAME`."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor: Any = function.__self__  # type: ignore[attr-defined]
        attribute = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        return attribute if name == "__get__" else f"set {attribute}"
    return name


class WriteBack:
    """Calls `write` with `values` after each in-place change of them."""

    def __init__(self, values: Tensor, write: Callable[[Tensor], None]) -> None:
        self.values, self._write, self._version = values, write, get_version(values)

    def flush(self) -> None:
        if get_version(self.values) != self._version:
            self.mark_flushed()
            self._write(self.values.detach())

    def mark_flushed(self) -> None:
        self._version = get_version(self.values)

    def is_aliased_by(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return False
        return tensor.untyped_storage().data_ptr() == self.values.untyped_storage().data_ptr() != 0


class WriteThroughTensor(Tensor):
    """A dense copy of a table's values, or a view of such a copy. An in-place change also changes the table."""

    write_back: WriteBack

    @classmethod
    def wrap(cls, tensor: Tensor, write_back: WriteBack) -> "WriteThroughTensor":
        """Returns an alias of `tensor`, which shares the storage of `write_back.values`."""
        alias = tensor.as_subclass(cls)
        alias.write_back = write_back
        return alias

    @classmethod
    @disable_compile
    def __torch_function__(
        cls, func: Function, types: Any, args: Arguments = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_called_by_compiler():
            # It follows `_base`, which would be another alias each time.
            with disable_torch_function():
                return func(*args, **(kwargs or {}))
        # `data` has its own version counter, which would hide a change.
        replacements: dict[str, Function] = {"data": Tensor.detach, "set data": _copy_without_grad}
        return call_with_values(replacements.get(get_operation_name(func), func), args, kwargs or {})

    def to_plain_tensor(self) -> Tensor:
        with disable_torch_function():
            return self.detach().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_plain_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.to_plain_tensor())


@torch.no_grad()
def _copy_without_grad(target: Tensor, source: Tensor) -> None:
    target.copy_(source)


class PlaceholderTensor(Tensor):
    """A tensor that does not contain the values that it represents."""

    owner: Binding
    #: What it represents, for error messages.
    description: ClassVar[str]

    def get_dtype(self) -> torch.dtype:
        raise NotImplementedError

    def read_values(self, operation: str) -> WriteThroughTensor:
        """Returns a dense copy of the values. `operation` is used in error messages."""
        raise NotImplementedError

    def intercept(self, operation: str, args: Arguments, kwargs: dict[str, Any]) -> Any:
        """Returns the result of `operation` if it needs no dense copy, and otherwise `NotImplemented`."""
        raise NotImplementedError

    def create_empty_tensor(self, shape: tuple[int, ...] = (0,)) -> Tensor:
        """Returns an ordinary tensor of `shape`, with this one's dtype and device."""
        with disable_torch_function():
            return self.new_empty(shape, dtype=self.get_dtype())

    def get_shape(self) -> tuple[int, int]:
        """Returns the table's shape. A hashed table has one row, so that `torch.nn.init` does not skip it."""
        return 1 if self.owner.rows is None else self.owner.rows, self.owner.dim

    @classmethod
    @disable_compile
    def __torch_function__(
        cls, func: Function, types: Any, args: Arguments = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation, kwargs = get_operation_name(func), kwargs or {}
        is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
        is_first = bool(args) and isinstance(args[0], PlaceholderTensor)
        is_shape_operation = operation in _SHAPE_OPERATIONS
        # The guards of `torch.compile` compare the real shape.
        if is_first and is_shape_operation and not is_called_by_compiler():
            return func(torch.empty(args[0].get_shape(), dtype=args[0].get_dtype(), device="meta"), *args[1:], **kwargs)
        is_metadata = is_shape_operation or (is_attribute and operation.removeprefix("set ") not in _VALUE_ATTRIBUTES)
        if is_metadata or operation in _METADATA_OPERATIONS or operation.startswith(("is_", "new_")):
            with disable_torch_function():
                return func(*args, **kwargs)
        if is_first and (result := args[0]._call_without_values(func, operation, args[1:], kwargs)) is not None:
            return result
        tensors: list[Tensor] = []
        _map_tensors((args, kwargs), tensors.append)
        placeholder = next(tensor for tensor in tensors if isinstance(tensor, PlaceholderTensor))
        if operation in ("to", "type_as") and not is_first and args[1:2] and args[1] is placeholder:
            return func(args[0], placeholder.create_empty_tensor(), *args[2:], **kwargs)
        result = placeholder.intercept(operation, args, kwargs)
        return call_with_values(func, args, kwargs) if result is NotImplemented else result

    def _call_without_values(self, func: Function, operation: str, args: Arguments, kwargs: dict[str, Any]) -> Any:
        """Returns the result of a cast that changes nothing or of a `_like` function, and otherwise None."""
        if operation in ("__repr__", "__format__"):
            return f"<{self.description} of table {self.owner.name}>"
        if operation in _CAST_OPERATIONS:
            probe = self.create_empty_tensor()
            return self if func(probe, *args, **kwargs) is probe else None
        if operation in _FILL_OPERATIONS and (operation == "full_like" or not self.owner.fits_dense_tensor):
            # `torch.optim.Adagrad` calls `full_like` for state that it never uses.
            return func(self.create_empty_tensor(()), *args, **kwargs).expand(self.get_shape())
        if operation.endswith("_like") and self.owner.fits_dense_tensor:
            return func(self.create_empty_tensor(self.get_shape()), *args, **kwargs)
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read_values("pickling").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read_values("deepcopy").to_plain_tensor()


def _map_tensors(value: Any, convert: Callable[[Tensor], Any]) -> Any:
    """Returns `value` with `convert` applied to the tensors in its lists, tuples and dictionaries."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, convert) for item in value)
    if type(value) is dict:
        return {key: _map_tensors(item, convert) for key, item in value.items()}
    return value


def call_with_values(function: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Calls `function` with a dense copy for each placeholder, and writes back those that it changes."""
    operation = get_operation_name(function)
    copies: dict[int, tuple[PlaceholderTensor, WriteThroughTensor]] = {}
    write_backs: dict[WriteBack, type[WriteThroughTensor]] = {}

    def replace_argument(tensor: Tensor) -> Tensor:
        if isinstance(tensor, PlaceholderTensor):
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor, tensor.read_values(operation)
            tensor = copies[id(tensor)][1]
        if isinstance(tensor, WriteThroughTensor):
            write_backs[tensor.write_back] = type(tensor)
        return tensor

    def replace_result(tensor: Tensor) -> Tensor:
        for placeholder, values in copies.values():
            if tensor is values:
                return placeholder
        for write_back, tensor_type in write_backs.items():
            if write_back.is_aliased_by(tensor):
                return tensor_type.wrap(tensor, write_back)
        return tensor

    args, kwargs = _map_tensors((args, kwargs), replace_argument)
    with disable_torch_function():
        result = _map_tensors(function(*args, **kwargs), replace_result)
    for write_back in write_backs:
        write_back.flush()
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        # A write through NumPy would not reach the table.
        result.flags.writeable = False
    return result
