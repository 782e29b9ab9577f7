"""The hooks through which torch's optimizers train tables, and save and load their state.

Before an optimizer reads its gradients, its tables are stepped and their `grad` becomes None, so that it skips them.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _optimizer_registry, _state
from ._binding import Binding
from ._dense_state import check_dense_state, has_dense_state
from ._eager import disable_compile
from ._private import call_when_optimizer_gets_parameters
from ._proxy import ProxyParameter
from ._trainer import TableTrainer
from ._update_rule import SUPPORTED_OPTIMIZERS, UpdateRule, find_rule_factory

StateDict = dict[str, Any]


class OptimizerExtension:
    """What this package stores in an optimizer that holds a table."""

    def __init__(self, trainer: TableTrainer | None, needs_step_hooks: bool) -> None:
        #: None for a kind of optimizer that cannot train tables.
        self.trainer, self.needs_step_hooks = trainer, needs_step_hooks


def get_extension(optimizer: Optimizer) -> OptimizerExtension | None:
    return getattr(optimizer, "_embersync_extension", None)


def install_extension(optimizer: Optimizer, extension: OptimizerExtension) -> None:
    vars(optimizer)["_embersync_extension"] = extension
    optimizer.register_state_dict_post_hook(_save_table_state, prepend=True)
    optimizer.register_load_state_dict_pre_hook(_load_table_state)
    optimizer.register_load_state_dict_post_hook(_restore_state_entries, prepend=True)
    if extension.needs_step_hooks:
        optimizer.register_step_post_hook(_reveal_gradients)


def list_bindings(optimizer: Optimizer) -> list[Binding]:
    return [
        parameter.owner
        for group in optimizer.param_groups
        for parameter in group["params"]
        if type(parameter) is ProxyParameter
    ]


def extend_optimizer(optimizer: Optimizer) -> None:
    """Registers `optimizer`, and installs the hooks if it holds a table."""
    _optimizer_registry.register_optimizer(optimizer)
    if get_extension(optimizer) is None and list_bindings(optimizer):
        create_rule = find_rule_factory(type(optimizer))
        trainer = None if create_rule is None else TableTrainer(create_rule, is_table_optimizer=False)
        install_extension(optimizer, OptimizerExtension(trainer, needs_step_hooks=True))


def attach_torch_optimizer(binding: Binding) -> None:
    """Gives the table the settings of the torch optimizer that holds it, if any, before its first step. Collective."""
    for optimizer in _optimizer_registry.find_optimizers(binding.parameter) if binding.optimizer_token is None else ():
        if (trainer := _get_trainer(optimizer)) is not None:
            trainer.apply_group_settings(optimizer.param_groups, binding)


def hide_gradients(bindings: list[Binding], is_hidden: bool = True) -> None:
    for binding in bindings:
        binding.is_hidden = is_hidden


@disable_compile
def _reveal_gradients(optimizer: Optimizer, args: object, kwargs: object) -> None:
    hide_gradients(list_bindings(optimizer), False)


@disable_compile
def _prepare_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The global hook before a step. It passes the step a closure that handles the tables."""
    extension = get_extension(optimizer)
    if extension is not None and not extension.needs_step_hooks:
        return None
    _optimizer_registry.record_step()
    if not (bindings := list_bindings(optimizer)):
        return None
    if extension is None:
        extend_optimizer(optimizer)
        return _prepare_step(optimizer, args, kwargs)
    trainer, closure = extension.trainer, args[1] if len(args) > 1 else kwargs.get("closure")
    if trainer is None and closure is None:
        # Its step may not accept a closure.
        _handle_tables(optimizer, None, bindings)
        return None

    # A closure runs after all hooks, and the user's closure may compute and clip the gradients.
    def run_closure() -> Any:
        loss = None
        if closure is not None:
            hide_gradients(bindings, False)
            loss = closure()
        _handle_tables(optimizer, trainer, bindings)
        return loss

    if len(args) > 1:
        return (args[0], run_closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": run_closure}


@disable_compile
def _handle_tables(optimizer: Optimizer, trainer: TableTrainer | None, bindings: list[Binding]) -> None:
    """Steps the tables that `optimizer` trains, and hides the gradients of all its tables from it."""
    if trainer is not None:
        trainer.step(optimizer)
    for binding in bindings:
        if binding.has_new_gradient and (trainer is None or not trainer.trains_table(binding)):
            if trainer is None and binding.gradients is not None and not _has_supported_optimizer(binding):
                raise NotImplementedError(
                    f"{type(optimizer).__name__} cannot train table {binding.name}: freeze the table, or pass it to a"
                    f" second optimizer. Tables support {SUPPORTED_OPTIMIZERS}"
                )
            binding.has_missed_step = binding.gradients is not None
    hide_gradients(bindings)


def _has_supported_optimizer(binding: Binding) -> bool:
    if binding.get_table_optimizer() is not None:
        return True
    optimizers = _optimizer_registry.find_optimizers(binding.parameter)
    return any(find_rule_factory(type(optimizer)) for optimizer in optimizers)


def _find_table_keys(optimizer: Optimizer, state_dict: StateDict) -> list[tuple[Any, dict[str, Any], Binding]]:
    """Returns the key in `state_dict["state"]`, the saved group and the binding of each table of `optimizer`."""
    return [
        (key, saved_group, parameter.owner)
        for group, saved_group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True)
        for parameter, key in zip(group["params"], saved_group["params"], strict=True)
        if type(parameter) is ProxyParameter
    ]


def _get_trainer(optimizer: Optimizer) -> TableTrainer | None:
    extension = get_extension(optimizer)
    return None if extension is None else extension.trainer


def _save_table_state(optimizer: Optimizer, state_dict: StateDict) -> None:
    trainer, state = _get_trainer(optimizer), state_dict["state"]
    for key, group, binding in _find_table_keys(optimizer, state_dict):
        state.pop(key, None)
        if trainer is not None and trainer.trains_table(binding) and _state.are_tables_included():
            # The group of a table that was always frozen may have settings that no table supports.
            is_unused = binding.optimizer_token is None and not binding.parameter.requires_grad
            state[key] = trainer.save_table_state(binding, is_unused or trainer.create_rule(group).has_state)


def has_same_groups(optimizer: Optimizer, state_dict: StateDict) -> bool:
    """Whether the groups of `state_dict` have as many parameters as those of `optimizer`."""
    saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
    return saved_sizes == [len(group["params"]) for group in optimizer.param_groups]


def _load_table_state(optimizer: Optimizer, state_dict: StateDict) -> None:
    """Restores the tables' entries, and removes them from `state_dict`, because torch would cast them to floats."""
    if not has_same_groups(optimizer, state_dict):
        # Torch reports this.
        return
    trainer, state = _get_trainer(optimizer), dict(state_dict["state"])
    snapshots: list[tuple[Binding, Tensor]] = []
    dense_states: list[tuple[Binding, UpdateRule, StateDict]] = []
    for key, group, binding in _find_table_keys(optimizer, state_dict):
        entry = state.pop(key, {})
        if trainer is None or not trainer.trains_table(binding) or not _state.are_tables_included():
            continue
        if "snapshot" in entry:
            snapshots.append((binding, entry["snapshot"]))
        elif has_dense_state(entry):
            rule = trainer.create_rule({**optimizer.defaults, **group})
            check_dense_state(binding, rule, entry)
            dense_states.append((binding, rule, entry))
    for binding, snapshot in snapshots:
        assert trainer is not None
        trainer.load_table_state(binding, snapshot)
    for binding, rule, entry in dense_states:
        assert trainer is not None
        trainer.load_dense_state(binding, rule, entry)
    state_dict["state"] = state


def _restore_state_entries(optimizer: Optimizer) -> None:
    if (trainer := _get_trainer(optimizer)) is not None:
        trainer.restore_state_entries(optimizer)


register_optimizer_step_pre_hook(_prepare_step)
call_when_optimizer_gets_parameters(extend_optimizer)
