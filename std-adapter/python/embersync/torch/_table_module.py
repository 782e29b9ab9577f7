"""The base class of the modules that have a table."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .. import InvalidError, Normal, Table, Uniform
from .._connect import connect_unless_launch_is_pending
from .._settings import Init
from ._binding import Binding
from ._module_state import load_table, save_table
from ._optimizer_hooks import attach_torch_optimizer
from ._proxy import ProxyParameter, raise_replaced_weight
from ._storage import parse_storage
from ._table_slot import TableSettings

_Module = TypeVar("_Module", bound="TableModule")
FIXED_ARGUMENTS = {"max_norm": None, "scale_grad_by_freq": False}
_LIFECYCLE_DEFAULTS = {"min_count": 1, "ttl_steps": None, "max_rows": None}
OUTPUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_supported(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise NotImplementedError(f"{name}={value!r} is not supported, only {' or '.join(map(repr, supported))}")


def draw_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


class TableModule(nn.Module):
    """The base class of `Embedding` and `EmbeddingBag`. Construction is collective."""

    weight: Tensor
    _binding: Binding
    _init: Init
    # `torch.distributed.checkpoint` requires an attribute for each key of `state_dict`.
    snapshot = None

    def _bind_table(self, arguments: dict[str, Any], field_sizes: tuple[int, ...] | None = None) -> None:
        """Initializes the module from its constructor's `arguments`."""
        nn.Module.__init__(self)
        for name in (*FIXED_ARGUMENTS, "norm_type"):
            setattr(self, name, arguments[name])
        rows, dim, padding = (
            None if arguments.get(name) is None else operator.index(arguments[name])
            for name in ("num_embeddings", "embedding_dim", "padding_idx")
        )
        if dim is None or dim < 1 or (rows or 0) < 0:
            raise InvalidError(f"num_embeddings must be >= 0 and embedding_dim >= 1, got {rows} rows of width {dim}")
        if padding is not None and rows is not None:
            if not -rows <= padding < rows:
                raise InvalidError(f"padding_idx {padding} is outside the table's {rows} rows")
            padding %= rows
        lifecycle = {
            name: operator.index(arguments[name])
            for name, default in _LIFECYCLE_DEFAULTS.items()
            if arguments.get(name, default) != default
        }
        if lifecycle and (rows is not None or min(lifecycle.values()) < 1):
            raise InvalidError(f"{lifecycle} must be >= 1 and need num_embeddings=None, got num_embeddings={rows}")
        if padding is not None and lifecycle.keys() - {"min_count"} and isinstance(self, nn.Embedding):
            raise InvalidError(f"padding_idx={padding} needs a permanent row, and {lifecycle} would remove it")
        weights, device, dtype = arguments.get("_weight"), arguments["device"], arguments.get("dtype")
        if weights is not None:
            device, dtype = weights.device, weights.dtype
        check_supported("dtype", dtype := dtype or torch.get_default_dtype(), *OUTPUT_DTYPES)
        self.num_embeddings, self.embedding_dim, self.padding_idx = rows, dim, padding
        job = arguments["job"] or connect_unless_launch_is_pending()
        settings = TableSettings(
            rows,
            dim,
            padding,
            arguments["init"],
            draw_seed(),
            field_sizes,
            parse_storage(arguments["storage"]),
            lifecycle,
        )
        binding = Binding(job, arguments["name"], None, settings)
        binding.output_dtype = dtype
        self._set_parameter(ProxyParameter.create(binding, device, requires_grad=True))
        if weights is not None:
            with binding.release_name_on_error():
                self.weight.detach().copy_(weights)

    def _set_parameter(self, parameter: ProxyParameter) -> None:
        self._binding, self._init = parameter.owner, parameter.owner.settings.init
        self._parameters["weight"] = parameter
        # The table's gradients are always sparse. DistributedDataParallel reads this for the proxy parameter.
        self.sparse = False
        if self._binding.module_reference is None:
            self._binding.module_reference = weakref.ref(self)

    @property
    def table(self) -> Table:
        """The table, for the NumPy interface. It is valid until it is dropped, as when the module is freed."""
        return self._binding.get_table()

    def _attach_optimizer(self) -> None:
        """Gives the table the optimizer that its first step would give it, which `Job.cache` needs. Collective."""
        attach_torch_optimizer(self._binding)

    def _to_table_ids(self, ids: ArrayLike) -> ArrayLike:
        """Converts the module's `ids` to the table's."""
        return ids

    def reset_parameters(self) -> None:
        """Initializes the table again with the module's `init`. A hashed table must not have been used."""
        init, weights = self._init, self.weight.detach()
        if isinstance(init, Normal):
            weights.normal_(init.mean, init.std)
        elif isinstance(init, Uniform):
            weights.uniform_(init.low, init.high)
        else:
            weights.fill_(init.value)
        if self.padding_idx is not None and not self._binding.can_set_init:
            weights[self.padding_idx] = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and value is not self._binding.parameter:
            raise_replaced_weight()
        if name in FIXED_ARGUMENTS:
            check_supported(name, value, FIXED_ARGUMENTS[name])
        if name == "padding_idx" and "_binding" in vars(self) and value != self._binding.padding_idx:
            raise NotImplementedError(
                f"the padding_idx of table {self._binding.name} is {self._binding.padding_idx}, and cannot change to"
                f" {value}: pass it to the constructor, or set it before convert()"
            )
        super().__setattr__(name, value)

    def _get_checked_binding(self) -> Binding:
        """Returns the binding. Raises `NotImplementedError` if the weight was replaced, as by `functional_call`."""
        if type(self._parameters.get("weight")) is not ProxyParameter:
            raise_replaced_weight()
        return self._binding

    def _reads_missing_as_zeros(self) -> bool:
        return self.num_embeddings is None and not self.training

    def _apply(self: _Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Module:
        parameter = self._binding.parameter
        assert isinstance(parameter, ProxyParameter)
        moved = fn(parameter.create_empty_tensor())
        check_supported("dtype", moved.dtype, *OUTPUT_DTYPES)
        parameter = parameter.move_like(moved)
        self._parameters["weight"] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = parameter

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        save_table(self._binding, destination, prefix)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        metadata, strict, missing, unexpected, errors = arguments
        try:
            if (missing_key := load_table(self._binding, state, prefix, metadata)) is not None:
                missing.append(missing_key)
        except ValueError as cause:
            errors.append(f"{prefix}{'weight' if self._binding.fits_dense_tensor else 'snapshot'}: {cause}")
        parameter, self._parameters["weight"] = self._parameters["weight"], None
        try:
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        finally:
            self._parameters["weight"] = parameter

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A class that `convert` has derived cannot be pickled by name.
        bases = type(self).__bases__ if vars(type(self)).get("_is_derived") else (type(self),)
        return _allocate_module, (bases,), dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._binding.module_reference is None:
            self._binding.module_reference = weakref.ref(self)

    def _pull_all_weights(self) -> Tensor:
        if self.num_embeddings is None:
            raise NotImplementedError("torch.nn has no hashed tables: module.table.written() returns ids and rows")
        return self._binding.pull_all().to(self.weight.device, self.weight.dtype)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        name = f", name={self._binding.name!r}" if self._binding.has_final_name else ""
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}{name}"


@functools.cache
def derive_class(user_type: type[nn.Module], table_type: type[TableModule]) -> type[TableModule]:
    """Returns a subclass of `user_type` in which `super()` refers to `table_type` before the class of `torch.nn`."""
    return type(user_type.__name__, (user_type, table_type), {"_is_derived": True, "__module__": user_type.__module__})


def _allocate_module(bases: tuple[Any, ...]) -> TableModule:
    module_type = derive_class(*bases) if len(bases) == 2 else bases[0]
    return module_type.__new__(module_type)
