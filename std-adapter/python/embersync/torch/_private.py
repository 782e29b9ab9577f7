"""Every use of a private interface of torch. The tests run with the oldest and the latest supported version.

`TableModule` also overrides `_apply`, `_save_to_state_dict` and `_load_from_state_dict` of `torch.nn.Module`, and uses
its `_parameters`. `TableOptimizer` overrides `Optimizer.profile_hook_step`.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_Tensor = TypeVar("_Tensor", bound=Tensor)

#: A context in which operations on a tensor subclass bypass its `__torch_function__`.
disable_torch_function = torch._C.DisableTorchFunctionSubclass

#: Whether a transform of `torch.func`, such as `vmap`, is running.
is_function_transform_active: Callable[[], bool] = torch._C._are_functorch_transforms_active

#: `torch.jit.is_tracing`, without its Python calls.
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing

#: Whether the current backward pass accumulates into every leaf: it has no `inputs`, and is no `torch.autograd.grad`.
is_backward_unrestricted: Callable[[], bool] = torch.autograd.Variable._execution_engine.is_checkpoint_valid

#: Calls a function at the end of the current backward pass.
call_after_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback


def find_accumulating_leaves(leaves: Iterable[Tensor]) -> set[int]:
    """Returns the `id` of each of `leaves`, inputs of the running autograd node, into which this pass accumulates."""
    leaf_ids = set(map(id, leaves))
    edges: Any = torch._C._current_autograd_node().next_functions
    return {
        id(node.variable)
        for node, _ in edges
        if id(getattr(node, "variable", None)) in leaf_ids and torch._C._will_engine_execute_node(node)
    }


def get_raw_stream(device: torch.device) -> int:
    """Returns the handle of the current stream of `device` without creating a `Stream`; 0 for the CPU."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def get_version(tensor: Tensor) -> int:
    """Returns the counter that an in-place change of `tensor` increments."""
    return tensor._version


def is_partial_view(tensor: Tensor) -> bool:
    """Whether `tensor` is a view of a tensor with another number of elements."""
    return tensor._base is not None and tensor._base.numel() != tensor.numel()


def is_storage_shared(tensor: Tensor) -> bool:
    """Whether any tensor but `tensor` and its base refers to its storage."""
    # The third expected reference is this storage object.
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2 + (tensor._base is not None)


def has_module_hooks(module: nn.Module) -> bool:
    """Whether `module` has a forward or backward hook of its own."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether `tensor` has a hook from `register_hook` or `register_post_accumulate_grad_hook`."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


#: Whether a profiler is recording.
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled

#: The name of the function with which `GradScaler` unscales gradients.
UNSCALE_OPERATION = "_amp_foreach_non_finite_check_and_unscale_"
unscale_dense_gradients: Callable[[list[Tensor], Tensor, Tensor], None] = getattr(torch, UNSCALE_OPERATION)


def is_called_by_compiler() -> bool:
    """Whether this thread is compiling, so that the caller is part of `torch.compile` and not of the traced program."""
    return torch._guards.CompileContext.try_get() is not None


def create_subclass(cls: type[_Tensor], tensor: Tensor) -> _Tensor:
    """Returns an instance of `cls` that shares the storage of `tensor`, and does not require a gradient."""
    with disable_torch_function():
        return cast(_Tensor, Tensor._make_subclass(cls, tensor))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether any hook but this package's one global hook observes the steps of `optimizer`."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    return len(_global_optimizer_pre_hooks) > 1 or bool(_global_optimizer_post_hooks)


def get_unhooked_step(optimizer_type: type[Optimizer]) -> Callable[[Optimizer], Any]:
    """Returns the `step` method of `optimizer_type`, without the wrapper that runs hooks."""
    step: Any = optimizer_type.step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def get_scaler_state(optimizer: Optimizer) -> tuple[Tensor | None, Tensor | None]:
    """Returns the overflow flag and the loss scale that `GradScaler` passes to the step of a fused optimizer."""
    return vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")


def call_when_optimizer_gets_parameters(callback: Callable[[Optimizer], None]) -> None:
    """Wraps two methods of `Optimizer` to call `callback`, since torch has no hook for construction or unpickling."""

    def wrap_method(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            callback(self)

        return wrapper

    for name in ("add_param_group", "__setstate__"):
        setattr(Optimizer, name, wrap_method(getattr(Optimizer, name)))


def is_called_to_create_optimizer_state() -> bool:
    """Whether the caller's caller is the function of `torch.distributed.checkpoint` that creates optimizer state."""
    return sys._getframe(2).f_code.co_name == "_init_optim_state"


def is_called_to_plan_checkpoint_load() -> bool:
    """Whether the caller's caller is the function of `torch.distributed.checkpoint` that compares tensor sizes."""
    return sys._getframe(2).f_code.co_name == "create_default_local_load_plan"


def is_wrapper_attribute(parent: nn.Module, name: str) -> bool:
    """Whether `parent` wraps a model for compilation or data parallelism, and holds it as the attribute `name`."""
    return name == "_orig_mod" or isinstance(parent, nn.parallel.DistributedDataParallel | nn.DataParallel)


def get_own_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the mutable dictionary of the parameters of `module` itself, which includes duplicates."""
    return module._parameters


def get_module_metadata(state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Returns the mutable metadata of the module at `prefix`, which `load_state_dict` passes back to it."""
    return getattr(state_dict, "_metadata", {}).get(prefix[:-1], {})


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which the compiler of PyTorch 2.8 would replace with True."""
    return torch.compiler.is_exporting()


# This is `torch.compiler.assume_constant_result`, which imports the compiler.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def register_side_effect(operator: torch._ops.OpOverload) -> None:
    """Keeps the compiler from removing, merging or reordering the calls of `operator`."""
    _register_effectful_op(operator, _EffectType.ORDERED)
