"""Saving and loading the tables of a module, and of other modules whose weights are tied to them."""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from . import _state
from ._binding import Binding
from ._private import get_module_metadata, get_own_parameters
from ._proxy import ProxyParameter

StateDict = dict[str, Any]


def _get_shared_weights(binding: Binding, state_dict: StateDict) -> Tensor:
    """Returns the table's value for `state_dict`. All keys of a tied weight get one tensor, as in torch."""
    dictionary_id, reference = binding.last_saved_weights or (None, None)
    weights = reference() if reference is not None and dictionary_id == id(state_dict) else None
    if weights is None or not any(value is weights for value in state_dict.values()):
        weights = _state.get_weights(binding)
        binding.last_saved_weights = id(state_dict), weakref.ref(weights)
    return weights


def save_table(binding: Binding, state_dict: StateDict, prefix: str) -> None:
    """Replaces the key `weight` of the module at `prefix` with the table's entry."""
    if not _state.are_tables_included():
        del state_dict[prefix + "weight"]
        get_module_metadata(state_dict, prefix)["table"] = binding.resolve_name()
        return
    if (key := _state.get_weights_key(binding)) != "weight":
        del state_dict[prefix + "weight"]
    state_dict[prefix + key] = _get_shared_weights(binding, state_dict)


def load_table(binding: Binding, state_dict: StateDict, prefix: str, metadata: StateDict) -> str | None:
    """Loads the table's entry and removes it from `state_dict`. Returns its key if it is missing. Collective."""
    if not _state.are_tables_included():
        if "table" in metadata:
            binding.switch_to_loaded_table(metadata["table"])
        return None
    if binding.rows is not None and prefix + "weight" in state_dict:
        _state.load_dense_weights(binding, state_dict.pop(prefix + "weight"))
    elif not binding.fits_dense_tensor and prefix + "snapshot" in state_dict:
        _state.load_snapshot_weights(binding, state_dict.pop(prefix + "snapshot"))
    else:
        return prefix + _state.get_weights_key(binding)
    return None


def _list_tied_tables(module: nn.Module) -> list[tuple[str, ProxyParameter]]:
    return [(name, value) for name, value in get_own_parameters(module).items() if type(value) is ProxyParameter]


def _save_tied_tables(module: nn.Module, state_dict: StateDict, prefix: str, metadata: StateDict) -> None:
    for name, parameter in _list_tied_tables(module):
        if _state.are_tables_included() and parameter.owner.fits_dense_tensor:
            state_dict[prefix + name] = _get_shared_weights(parameter.owner, state_dict)
        else:
            del state_dict[prefix + name]


def _load_tied_tables(module: nn.Module, state_dict: StateDict, prefix: str, *_: object) -> None:
    for name, parameter in _list_tied_tables(module):
        if not (_state.are_tables_included() and parameter.owner.fits_dense_tensor):
            state_dict[prefix + name] = parameter
        elif prefix + name in state_dict and state_dict[prefix + name].shape == parameter.shape:
            _state.load_dense_weights(parameter.owner, state_dict[prefix + name])
            # Torch then copies the parameter to itself, which does nothing.
            state_dict[prefix + name] = parameter


def register_tied_table(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    """Installs the hooks for a `module`, such as a softmax head, that has a table's `parameter` as `name`."""
    if type(parameter) is ProxyParameter and vars(module).keys().isdisjoint(["_binding", "_has_tied_tables"]):
        vars(module)["_has_tied_tables"] = True
        module.register_state_dict_post_hook(_save_tied_tables)
        module.register_load_state_dict_pre_hook(_load_tied_tables)


register_module_parameter_registration_hook(register_tied_table)
