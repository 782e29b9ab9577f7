"""The parameter that represents a table wherever torch expects one: a module's `weight`."""

import dataclasses
import math
import sys
import weakref
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from .. import Constant, InvalidError, Job, Normal, Uniform
from .._connect import connect_unless_launch_is_pending
from .._settings import Init
from ._binding import Binding
from ._dense_weights import AttachWeights, attach_write_back, read_weights, write_changed_weights
from ._eager import disable_compile
from ._lookup import look_up_rows
from ._lookup_call import reject_transform
from ._placeholder import Arguments, PlaceholderTensor, WriteThroughTensor
from ._private import create_subclass, disable_torch_function, is_called_to_create_optimizer_state
from ._proxy_gradient import ProxyGradient, replace_gradient
from ._table_slot import TableSettings

_DENSE_ACCESS_HINT = (
    "call the module to read rows, pass code that computes with every parameter"
    " embersync.torch.dense_parameters(model), and pass fully_shard the weight in ignored_params"
)
_INITIALIZERS = {"constant_", "fill_", "kaiming_uniform_", "normal_", "uniform_", "zero_"}


class ProxyWeights(PlaceholderTensor):
    """A table's weights. The `data` of its parameter has this type."""

    description = "weight"

    def get_dtype(self) -> torch.dtype:
        return self.owner.output_dtype

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad and type(self) is ProxyWeights:
            raise NotImplementedError(
                f"a detached weight of table {self.owner.name} gets no gradient: clone() it first"
            )
        return super().requires_grad_(requires_grad)

    def read_values(self, operation: str) -> WriteThroughTensor:
        binding = self.owner
        binding.check_fits_dense_tensor(f"{operation} on a weight", _DENSE_ACCESS_HINT)
        weights = read_weights(binding, self.get_dtype(), torch.device("cpu") if self.is_meta else self.device)
        if self.requires_grad and torch.is_grad_enabled():
            weights = AttachWeights.apply(binding.parameter, (binding, weights))
        return attach_write_back(binding, weights, write_changed_weights)

    def intercept(self, operation: str, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if operation in ("grad", "register_hook", "register_post_accumulate_grad_hook"):
            raise NotImplementedError(
                f"{'autograd.grad' if operation == 'grad' else operation} does not support table {self.owner.name}:"
                " apply it to the module's output, or to embersync.torch.dense_parameters(model)"
            )
        if operation == "embedding" and len(args) == 2 and args[1] is self:
            return self._look_up_rows(*args, **kwargs)
        # The functions of `torch.nn.init` pass the tensor by keyword.
        kwargs = dict(kwargs)
        target, *args_after_target = args or (kwargs.pop("tensor", None),)
        if target is not self:
            return NotImplemented
        if operation in ("data", "detach"):
            weights = create_subclass(ProxyWeights, self)
            weights.owner, self.owner.weight_aliases[id(weights)] = self.owner, weights
            return weights
        if operation in ("copy_", "set data") and args_after_target:
            return self._overwrite(args_after_target[0], is_replacement=operation == "set data")
        if operation in _INITIALIZERS:
            return self._initialize(operation, args_after_target, kwargs)
        return NotImplemented

    def _look_up_rows(self, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Any:
        """Implements `torch.nn.functional.embedding`, unless its arguments differ from the module's."""
        is_supported = not options.get("max_norm") and not options.get("scale_grad_by_freq")
        if is_supported and padding_idx == self.owner.padding_idx and self is self.owner.parameter:
            return look_up_rows(self.owner, input)
        return NotImplemented

    def _overwrite(self, source: Any, is_replacement: bool) -> Any:
        if isinstance(source, ProxyWeights) and source.owner is self.owner:
            return None if is_replacement else self
        if self.owner.rows is None:
            return NotImplemented
        with torch.no_grad():
            weights = source.read_values("copy_") if isinstance(source, PlaceholderTensor) else torch.as_tensor(source)
            sizes = zip(weights.shape[::-1], self.get_shape()[::-1], strict=False)
            if not is_replacement and weights.dim() <= 2 and all(size in (1, expected) for size, expected in sizes):
                weights = weights.expand(self.get_shape())
            if is_replacement and isinstance(self, ProxyParameter):
                self._materialize_aliases()
            self.owner.assign_all(weights.detach())
        if is_replacement and weights.is_floating_point() and isinstance(self, ProxyParameter) and not self.is_meta:
            self.move_like(weights)
        return None if is_replacement else self

    def _materialize_aliases(self) -> None:
        """Turns earlier results of `data` into plain tensors: as in torch, they keep the values that it replaces."""
        if aliases := list(self.owner.weight_aliases.values()):
            weights = self.read_values("assigning data").to_plain_tensor().detach()
            for alias in aliases:
                del vars(alias)["owner"]
                alias.__class__ = Tensor
                alias.data = weights
            self.owner.weight_aliases.clear()

    def _initialize(self, operation: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Sets the initializer of a table that has no rows yet, which needs no dense copy."""
        if self.owner.can_set_init and kwargs.pop("generator", None) is None:
            self.owner.set_init(_create_initializer(operation, self.get_shape(), args, kwargs))
            return self
        if self.owner.rows is None:
            raise InvalidError(
                f"table {self.owner.name} is hashed, so it can be initialized only without a generator, and only before"
                " its first lookup and its optimizer's first use"
            )
        return NotImplemented


def _create_initializer(operation: str, shape: tuple[int, int], args: list[Any], kwargs: dict[str, Any]) -> Init:
    """Returns the distribution of the tensor method or `torch.nn.init` function `operation` with these arguments."""

    def get_argument(index: int, names: tuple[str, ...], default: float) -> float:
        return float(args[index] if index < len(args) else next((kwargs[n] for n in names if n in kwargs), default))

    if operation == "normal_":
        return Normal(get_argument(1, ("std",), 1), get_argument(0, ("mean",), 0))
    if operation == "uniform_":
        return Uniform(get_argument(0, ("a", "from"), 0), get_argument(1, ("b", "to"), 1))
    if operation == "kaiming_uniform_":
        fan = shape[{"fan_in": 1, "fan_out": 0}[kwargs["mode"].lower()]]
        bound = math.sqrt(3.0) * (nn.init.calculate_gain(kwargs["nonlinearity"], kwargs["a"]) / math.sqrt(fan))
        return Uniform(-bound, bound)
    return Constant(get_argument(0, ("val", "value"), 0))


class ProxyParameter(ProxyWeights, nn.Parameter):
    """A table's parameter, whose `grad` represents the gradients in its `owner`."""

    _gradient: ProxyGradient | None

    @classmethod
    def create(cls, owner: Binding, device: Any, requires_grad: bool) -> "ProxyParameter":
        return cls.convert(nn.Parameter(torch.empty(0, device=device), requires_grad), owner)

    @classmethod
    def convert(cls, parameter: Any, owner: Binding) -> "ProxyParameter":
        """Turns the `torch.nn.Parameter` `parameter` into that of `owner`, in place, and frees its values."""
        parameter.grad = None
        parameter.data = torch.empty(0, 1, dtype=torch.float32, device=parameter.device)
        parameter.__class__ = cls
        parameter.owner, parameter._gradient = owner, None
        owner.parameter_reference = weakref.ref(parameter)
        return parameter

    def move_like(self, other: Tensor) -> "ProxyParameter":
        """Gives this parameter the device and dtype of `other`, and returns it, or its replacement."""
        self.owner.output_dtype, self._gradient = other.dtype, None
        if other.is_meta != self.is_meta:
            return ProxyParameter.create(self.owner, other.device, self.requires_grad)
        with disable_torch_function():
            self.data = self.new_empty(0, 1, device=other.device)
        return self

    @property
    def requires_grad(self) -> bool:
        # Every lookup reads this, and bypassing `__torch_function__` is faster.
        with disable_torch_function():
            return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    @property
    def grad(self) -> Tensor | None:
        binding = self.owner
        if binding.is_hidden:
            return None
        # With several ranks, one that has not used the table must still enter the collectives of clipping.
        if binding.gradients is None and (
            not binding.is_distributed or not self.requires_grad or is_called_to_create_optimizer_state()
        ):
            return None
        return self._create_gradient() if self._gradient is None else self._gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        # The two expected references are the attribute and the argument. Reusing the tensor saves time in each step.
        if self._gradient is not None and value is not self._gradient and sys.getrefcount(self._gradient) > 2:
            # As in torch, a `grad` that the program has kept retains its values.
            self._gradient.owner, self._gradient = self.owner.copy_with_gradients(), None
        if value is None:
            self.owner.gradients = None
        else:
            replace_gradient(self.owner, value)

    @disable_compile
    def _create_gradient(self) -> Tensor:
        with torch.inference_mode(False):
            self._gradient = create_subclass(ProxyGradient, self)
        self._gradient.owner = self.owner
        return self._gradient

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProxyParameter":
        """Returns the parameter of a copy of the table. Collective."""
        # A copy of assigned weights must not start the job, whose other ranks may not exist yet.
        table_copy = self._copy_table()
        return table_copy.create_parameter(self.owner.job if self.owner.is_connected else None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickle_parameter, (self._copy_table(),)

    def _copy_table(self) -> "_TableCopy":
        binding = self.owner
        if binding.fits_dense_tensor:
            weights = binding.pull_all()
        else:
            weights = torch.from_numpy(binding.job._native.snapshot(binding.get_table()))
        # FTRL discards random initial values, so it must do that in a copy of them too.
        is_pretrained = (
            binding.has_assigned_weights or binding.get_table().steps > 0 or binding.name in binding.job._loaded_tables
        )
        options = (self.device, self.get_dtype(), self.requires_grad)
        return _TableCopy(binding.get_path_for_copy(), binding.settings, weights, is_pretrained, *options)


@dataclasses.dataclass
class _TableCopy:
    """The weights and settings of a table, without its optimizer's state."""

    path: str
    settings: TableSettings
    #: All rows, or a snapshot of the written rows.
    weights: Tensor
    is_pretrained: bool
    device: torch.device
    dtype: torch.dtype
    requires_grad: bool

    def create_parameter(self, job: Job | None) -> ProxyParameter:
        binding = Binding(job, None, self.path, self.settings)
        parameter, binding.output_dtype = ProxyParameter.create(binding, self.device, self.requires_grad), self.dtype
        if binding.fits_dense_tensor:
            binding.assign_all(self.weights, self.is_pretrained)
        elif not binding.job._should_skip_collective():
            binding.job._native.restore(binding.get_table(), np.asarray(self.weights.cpu()), True)
        return parameter


def _unpickle_parameter(table_copy: _TableCopy) -> ProxyParameter:
    return table_copy.create_parameter(connect_unless_launch_is_pending())


def raise_replaced_weight() -> NoReturn:
    if torch.compiler.is_exporting():
        reject_transform("torch.export")
    raise NotImplementedError(
        "a table's weight cannot be replaced: write to it with weight.copy_, tie weights before convert(), pass it to"
        " fully_shard in ignored_params, or use module.to_torch()"
    )
