"""Converting the embedding modules of a model in place."""

from typing import TypeVar

import torch
from torch import nn

from .. import Job
from .._connect import connect_unless_launch_is_pending
from . import _optimizer_registry
from ._binding import Binding
from ._collections import convert_collection
from ._module_state import register_tied_table
from ._modules import STANDARD_NORMAL, Embedding, EmbeddingBag
from ._optimizer_hooks import extend_optimizer
from ._private import get_own_parameters, has_gradient_hooks
from ._proxy import ProxyParameter
from ._storage import parse_storage
from ._table_module import FIXED_ARGUMENTS, OUTPUT_DTYPES, TableModule, check_supported, derive_class, draw_seed
from ._table_slot import TableSettings

_Model = TypeVar("_Model", bound=nn.Module)
_TorchModule = nn.Embedding | nn.EmbeddingBag


def convert(model: _Model, *, prefix: str = "", storage: str | torch.device = "cpu", job: Job | None = None) -> _Model:
    """Moves the weights of every `torch.nn.Embedding` and `EmbeddingBag` in `model` into tables. Collective.

    Modules and parameters are changed in place, so sharing, tied weights, freezing, hooks, subclasses and `state_dict`
    keys are kept, and so are references to them. The tables get rank 0's weights. A module on the meta device gets a
    table whose rows are initialized when they are first read.

    Args:
        model: Any module, which may itself be an embedding.
        prefix: The start of the tables' names, which end with the modules' paths. If a live module has a name already,
            the new table gets the suffix `#2`, `#3`, and so on.
        storage: "cpu", or "cuda" or "cuda:N" to keep the tables and their optimizers on a GPU.
        job: By default `embersync.connect()`.

    Returns:
        `model`.

    Raises:
        NotImplementedError: A module has `max_norm`, `scale_grad_by_freq`, `mode="max"` or a weight that has hooks
            or is no plain parameter, or an optimizer has state for it. No module has been changed.

    Example:
        >>> model = embersync.torch.convert(model)
        >>> optimizer = torch.optim.Adam(model.parameters())
    """
    modules = [
        (path, module)
        for path, module in model.named_modules(prefix=prefix.removesuffix("."))
        if isinstance(module, _TorchModule) and not isinstance(module, TableModule)
    ]
    storage = parse_storage(storage)
    padding_indices: dict[int, int | None] = {}
    for path, module in modules:
        try:
            _check_convertible(module, padding_indices)
        except NotImplementedError as cause:
            raise NotImplementedError(f"cannot convert {path or type(module).__name__}: {cause}") from None
    job = job or (connect_unless_launch_is_pending() if modules else None)
    for path, module in modules:
        _convert_module(module, path, storage, job)
    for submodule in model.modules():
        convert_collection(submodule)
        for name, parameter in get_own_parameters(submodule).items():
            register_tied_table(submodule, name, parameter)
    for optimizer in _optimizer_registry.list_optimizers():
        extend_optimizer(optimizer)
    return model


def _check_convertible(module: _TorchModule, padding_indices: dict[int, int | None]) -> None:
    """`padding_indices` has the `padding_idx` of each weight that was checked, by its `id`."""
    for name, value in FIXED_ARGUMENTS.items():
        check_supported(name, getattr(module, name), value)
    if isinstance(module, nn.EmbeddingBag):
        check_supported("mode", module.mode, "sum", "mean")
    weight = get_own_parameters(module).get("weight")
    if type(weight) not in (nn.Parameter, ProxyParameter):
        raise NotImplementedError("its weight is parametrized, pruned or sharded: convert the model before that")
    assert weight is not None
    if has_gradient_hooks(weight):
        raise NotImplementedError("its weight has a gradient hook: register that on the module's output")
    check_supported("dtype", weight.dtype, *OUTPUT_DTYPES)
    shared_index = weight.owner.padding_idx if type(weight) is ProxyParameter else module.padding_idx
    if (shared_index := padding_indices.setdefault(id(weight), shared_index)) != module.padding_idx:
        raise NotImplementedError(f"it shares its weight with a module whose padding_idx is {shared_index}")
    for optimizer in _optimizer_registry.find_optimizers(weight) if type(weight) is nn.Parameter else ():
        if (state := optimizer.state.get(weight)) and float(state.get("step", 1)):
            raise NotImplementedError(f"{type(optimizer).__name__} has state for it: convert the model before training")


def _convert_module(module: _TorchModule, path: str, storage: str, job: Job | None) -> None:
    weight = module.weight
    if not isinstance(weight, ProxyParameter):
        # Assigned weights need no seed, and drawing one would change the random numbers of the rest of the program.
        seed = draw_seed() if weight.is_meta else 0
        rows, dim = weight.shape
        storage = str(weight.device) if storage == "cuda" and weight.is_cuda else storage
        settings = TableSettings(rows, dim, module.padding_idx, STANDARD_NORMAL, seed, storage=storage)
        binding = Binding(job, None, path, settings)
        binding.output_dtype = weight.dtype
        if not weight.is_meta:
            with binding.release_name_on_error():
                binding.assign_all(weight.detach())
        weight = ProxyParameter.convert(weight, binding)
    user_type: type = type(module)
    table_type: type = Embedding if isinstance(module, nn.Embedding) else EmbeddingBag
    is_subclass = user_type not in (nn.Embedding, nn.EmbeddingBag)
    module.__class__ = derive_class(user_type, table_type) if is_subclass else table_type
    assert isinstance(module, TableModule)
    module._set_parameter(weight)
