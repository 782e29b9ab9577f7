"""The base class of this package's optimizers."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from .. import InvalidError, MismatchError
from . import _optimizer_registry, _state
from ._binding import Binding
from ._eager import disable_compile
from ._optimizer_hooks import OptimizerExtension, has_same_groups, hide_gradients, install_extension, list_bindings
from ._private import get_unhooked_step, has_step_hooks, is_profiling
from ._proxy import ProxyParameter
from ._ranks import check_same_on_all_ranks
from ._trainer import TableTrainer
from ._update_rule import Group, RuleFactory

Params = nn.Module | Iterable[nn.Module | Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


def _is_table(parameter: object) -> bool:
    return type(parameter) is ProxyParameter


class TableOptimizer(torch.optim.Optimizer):
    """An optimizer that also accepts modules, for the tables within them. Construction and `step` are collective."""

    _create_rule: ClassVar[RuleFactory]
    #: The class of `torch.optim` that updates dense parameters, if there is one.
    _dense_type: ClassVar[type[torch.optim.Optimizer] | None]

    def __init__(self, params: Params, *args: Any, **kwargs: Any) -> None:
        groups: list[Any] = [params] if isinstance(params, nn.Module) else list(params)
        if not groups:
            raise InvalidError("params is empty: an optimizer needs a parameter, or a module with a table")
        self._trainer = TableTrainer(type(self)._create_rule, is_table_optimizer=True)
        self._has_dense_parameters = self._is_built = self._has_stepped = False
        # The modules whose dense parameters the second step checks. Their optimizer may be built after the first.
        self._unchecked_modules: list[nn.Module] = []
        super().__init__(groups if isinstance(groups[0], dict) else [{"params": groups}], *args, **kwargs)
        # No table loses an earlier optimizer's state until all groups are accepted.
        self._is_built = True
        self._claim_tables(self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        if not self.param_groups:
            install_extension(self, OptimizerExtension(self._trainer, needs_step_hooks=False))
        parameters = self._list_parameters(param_group["params"])
        if not all(map(_is_table, parameters)):
            if self._dense_type is None:
                raise InvalidError(
                    f"{type(self).__name__} trains only tables: pass it their modules, and pass"
                    " embersync.torch.dense_parameters(model) to an optimizer of torch.optim"
                )
            self._has_dense_parameters = True
        for binding in set(list_bindings(self)).intersection(getattr(item, "owner", None) for item in parameters):
            raise InvalidError(f"table {binding.name} is in two groups")
        group = {**param_group, "params": parameters}
        if self._is_built:
            self._claim_tables([{**self.defaults, **group}])
        super().add_param_group(group)

    def _list_parameters(self, params: Any) -> list[Tensor]:
        """Returns the distinct parameters in `params`, with the tables' parameters for each module."""
        parameters, paths = [], []
        for item in [params] if isinstance(params, nn.Module | Tensor) else params:
            if not isinstance(item, nn.Module):
                parameters.append(item[1] if isinstance(item, tuple) else item)
                continue
            tables = [(path, parameter) for path, parameter in item.named_parameters() if _is_table(parameter)]
            if not tables:
                raise InvalidError(
                    f"this {type(item).__name__} has no embersync.torch.Embedding or EmbeddingBag:"
                    " pass its parameters() instead"
                )
            parameters += [parameter for _, parameter in tables]
            paths += [(path, parameter.owner) for path, parameter in tables]  # type: ignore[attr-defined]
            self._unchecked_modules.append(item)
        if paths:
            names = [(path, binding.resolve_name()) for path, binding in paths]
            check_same_on_all_ranks(paths[0][1].job, "an optimizer's tables", names)
        return list(dict.fromkeys(parameters))

    def _claim_tables(self, groups: list[Group]) -> None:
        trainer = self._trainer
        updates = [
            (binding, trainer.create_rule(group), float(group["lr"]))
            for group, binding in trainer.iterate_tables(groups)
        ]
        if updates:
            trainer.claim_tables(updates)
        for binding, _, _ in updates:
            binding.table_optimizer_reference = weakref.ref(self)

    def _apply_group_settings(self, binding: Binding) -> None:
        self._trainer.apply_group_settings(self.param_groups, binding)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for binding in list_bindings(self):
            if set_to_none:
                binding.parameter.grad = None
            else:
                binding.clear_gradients()
            binding.mark_gradients_consumed()
        if self._has_dense_parameters:
            super().zero_grad(set_to_none)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Applies torch's wrapper to `func` only for hooks and profilers, since it takes longer than a small step."""
        wrapped_step = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: TableOptimizer, *args: Any, **kwargs: Any) -> Any:
            return (wrapped_step if has_step_hooks(self) or is_profiling() else func)(self, *args, **kwargs)

        return disable_compile(step)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes the gradients of this optimizer's tables, commits the job's step, and updates any dense parameters.

        Args:
            closure: A function that computes the gradients, and returns the loss, which `step` returns.

        Raises:
            InvalidError: In the second step, a module that was passed to this optimizer has a dense parameter with a
                gradient, and no optimizer holds that parameter.
            NotFiniteError: A table's gradient is infinite or NaN. This rank's step is committed empty.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _optimizer_registry.record_step()
        if self._unchecked_modules and self._has_stepped:
            self._check_dense_parameters()
        self._has_stepped = True
        self._trainer.step(self)
        if self._has_dense_parameters and self._dense_type is not None:
            hide_gradients(bindings := list_bindings(self))
            try:
                get_unhooked_step(self._dense_type)(self)
            finally:
                hide_gradients(bindings, False)
        return loss

    def _check_dense_parameters(self) -> None:
        for module in self._unchecked_modules:
            for name, parameter in module.named_parameters():
                is_trained = not _is_table(parameter) and parameter.requires_grad and parameter.grad is not None
                if is_trained and not _optimizer_registry.has_optimizer(parameter):
                    raise InvalidError(
                        f"no optimizer holds the parameter {name} of {type(module).__name__}, because a module stands"
                        f" only for its tables: pass {type(self).__name__} model.parameters(), or freeze the parameter"
                    )
        self._unchecked_modules = []

    def __getstate__(self) -> NoReturn:
        raise TypeError("a table's optimizer cannot be pickled or copied: use its state_dict()")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores rank 0's `state_dict`, and keeps the weights. Collective.

        Raises:
            MismatchError: It is of another kind of optimizer or of other tables, or lacks a table's state.
        """
        state_dict = self._upgrade_state_dict(state_dict)
        saved_groups = state_dict["param_groups"]
        if not has_same_groups(self, state_dict) or any(self.defaults.keys() - group.keys() for group in saved_groups):
            raise MismatchError(
                f"the state_dict is not of an embersync.torch.{type(self).__name__} with these tables:"
                " load only the modules' weights, and keep this optimizer's initial state"
            )
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                is_missing = "snapshot" not in state_dict["state"].get(key, ())
                if _is_table(parameter) and is_missing and _state.are_tables_included():
                    raise MismatchError(
                        f"the state_dict has no state for table {parameter.owner.name}: if job.load restores that,"
                        " load this within embersync.torch.tables_left_out(). Otherwise load only the modules' weights"
                    )
        super().load_state_dict(state_dict)

    def _upgrade_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Converts the format of release 0.1, whose first group ends with an extra key and which has fewer settings."""
        saved_groups, table_count = state_dict["param_groups"], len(list_bindings(self))
        expected_sizes = [len(group["params"]) + (index == 0) for index, group in enumerate(self.param_groups)]
        has_extra_key = [len(group["params"]) for group in saved_groups] == expected_sizes
        if self._has_dense_parameters or not has_extra_key or len(state_dict["state"]) > table_count:
            return state_dict
        keys = iter(range(table_count))
        newer_settings = {name: self.defaults[name] for name in self.defaults.keys() & {"decoupled_weight_decay"}}
        groups = [
            {**newer_settings, **saved_group, "params": [next(keys) for _ in group["params"]]}
            for group, saved_group in zip(self.param_groups, saved_groups, strict=True)
        ]
        return {**state_dict, "param_groups": groups}
