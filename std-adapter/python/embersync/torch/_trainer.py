"""The part of an optimizer that trains tables. Torch's optimizers and those of this package each have one."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import InvalidError, Job, MismatchError
from . import _state
from ._binding import Binding
from ._dense_state import assign_dense_state
from ._device_step import push_and_step
from ._indirect_step import Push, check_rule_is_supported, prepare_indirect_step
from ._private import get_scaler_state
from ._proxy import ProxyParameter
from ._ranks import check_job_is_distributed, check_same_on_all_ranks
from ._update_rule import Group, RuleFactory, UpdateRule, have_same_settings

#: A table, the rule of its group, and its learning rate.
TableUpdate = tuple[Binding, UpdateRule, float]


class TableTrainer:
    """Trains the tables among the parameters of an optimizer, to which it has no reference."""

    def __init__(self, create_rule: RuleFactory, is_table_optimizer: bool) -> None:
        self.create_rule = create_rule
        # An optimizer of torch skips the tables that one of `embersync.torch` holds.
        self._is_table_optimizer = is_table_optimizer
        self._token = object()
        self._job: Job | None = None
        # The tables that have had this optimizer's state, and those of them that have an entry in its `state`.
        self._claimed_bindings: set[Binding] = set()
        self._started_bindings: set[Binding] = set()

    def trains_table(self, binding: Binding) -> bool:
        return self._is_table_optimizer or binding.get_table_optimizer() is None

    def iterate_tables(self, groups: list[Group]) -> Iterator[tuple[Group, Binding]]:
        """Yields each table that this optimizer trains, with its group."""
        for group in groups:
            for parameter in group["params"]:
                if type(parameter) is ProxyParameter and self.trains_table(parameter.owner):
                    yield group, parameter.owner

    def step(self, optimizer: Optimizer) -> None:
        """Pushes the gradients of the tables in one native call, and commits a step of the job. Collective."""
        found_inf, loss_scale = get_scaler_state(optimizer)
        if found_inf is not None and found_inf.item():
            return
        pushes: list[Push] = []
        callbacks: list[Callable[[], None]] = []
        try:
            if indirect_updates := self._collect_direct_pushes(optimizer, loss_scale, pushes):
                self._collect_indirect_pushes(optimizer, indirect_updates, pushes, callbacks)
        except BaseException:
            # A rank whose gradients were rejected commits an empty step, and so stays synchronized with the others.
            if self._job is not None:
                self._job._native.push_and_step([])
            raise
        if self._job is not None and (pushes or self._job.size > 1 or self._is_table_optimizer):
            push_and_step(self._job, pushes)
        for callback in callbacks:
            callback()

    def _collect_direct_pushes(
        self, optimizer: Optimizer, loss_scale: Tensor | None, pushes: list[Push]
    ) -> list[TableUpdate]:
        """Appends the pushes of the tables that are ready for their group's rule, and returns the other tables."""
        indirect_updates, token, state = [], self._token, optimizer.state
        for group in optimizer.param_groups:
            rule = None
            for parameter in group["params"]:
                if type(parameter) is not ProxyParameter:
                    continue
                binding = parameter.owner
                if binding.table_optimizer_reference is not None and not self.trains_table(binding):
                    continue
                if binding.optimizer_token is None and binding.gradients is None and not parameter.requires_grad:
                    continue
                if rule is None:
                    rule, lr = self.create_rule(group), float(group["lr"])
                if loss_scale is not None and not binding.is_unscaled:
                    binding.scale_gradients(1 / float(loss_scale))
                    binding.is_unscaled = True
                if binding.gradients is None and binding.has_missed_step:
                    _raise_cleared_gradients(binding)
                binding.has_new_gradient = binding.has_missed_step = False
                if binding.optimizer_token is token and binding.direct_rule == rule and state.get(parameter):
                    if binding.gradients is not None:
                        binding.weights_version += lr != 0
                        pushes.append((binding.get_table(), lr, binding.gradients))
                elif binding.gradients is not None or parameter.requires_grad:
                    indirect_updates.append((binding, rule, lr))
        return indirect_updates

    def _collect_indirect_pushes(
        self, optimizer: Optimizer, updates: list[TableUpdate], pushes: list[Push], callbacks: list[Callable[[], None]]
    ) -> None:
        """Appends the pushes for a table's first step, and for rules that its optimizer does not implement alone."""
        for binding, _, _ in updates:
            # Emptying `state` resets a torch optimizer.
            if binding in self._started_bindings and not optimizer.state.get(binding.parameter):
                self._check_has_state(binding)
                _state.reset_optimizer_state(binding)
        job = self.claim_tables(updates)
        # Any process group is initialized before the first step.
        check_job_is_distributed(job)
        has_gradients: Any = np.array([binding.gradients is not None for binding, _, _ in updates], np.int32)
        has_gradients = job.all_reduce(has_gradients, "max") if job.size > 1 else has_gradients
        for (binding, rule, lr), has_gradient in zip(updates, has_gradients, strict=True):
            if binding not in self._started_bindings or not optimizer.state.get(binding.parameter):
                optimizer.state[binding.parameter] = self._create_state_entry(binding)
            self._started_bindings.add(binding)
            binding.has_stepped, binding.pending_snapshot = True, None
            table_settings = binding.get_table().optimizer
            if rule.is_direct and table_settings and have_same_settings(rule.create_settings(lr), table_settings):
                binding.direct_rule = rule
            if has_gradient:
                # A step with a learning rate of 0 changes no weight. `torch.distributed.checkpoint` runs such a step.
                binding.weights_version += lr != 0
                push, callback = prepare_indirect_step(binding, rule, lr)
                pushes.append(push)
                callbacks += [callback] if callback else []

    def apply_group_settings(self, groups: list[Group], binding: Binding) -> None:
        """Gives the table of `binding` the optimizer that its next step would give it. Collective."""
        for group, other in self.iterate_tables(groups):
            if other is binding:
                self.claim_tables([(binding, self.create_rule(group), float(group["lr"]))])

    def claim_tables(self, updates: list[TableUpdate]) -> Job:
        """Gives each table an optimizer for its rule, and returns their job. Collective.

        As in torch, this optimizer does not inherit an earlier one's state. It keeps state that `job.load` restored.
        """
        job = self._job or updates[0][0].job
        for binding, rule, _ in updates:
            if binding.job is not job:
                raise InvalidError("an optimizer's tables must belong to one job")
            check_rule_is_supported(binding, rule)
            if rule.has_state:
                self._check_has_state(binding)
        if new_names := [binding.resolve_name() for binding, _, _ in updates if binding not in self._claimed_bindings]:
            check_same_on_all_ranks(job, "an optimizer's tables", new_names)
        self._job = job
        for binding, rule, lr in () if job._should_skip_collective() else updates:
            _attach_optimizer(binding, rule, lr, should_reset=binding.optimizer_token not in (None, self._token))
            self._set_claimed(binding)
        return job

    def _set_claimed(self, binding: Binding) -> None:
        binding.optimizer_token, binding.direct_rule = self._token, None
        self._claimed_bindings.add(binding)

    def _check_has_state(self, binding: Binding) -> None:
        """Raises `InvalidError` if a later optimizer has replaced this one's state in the table."""
        if binding in self._claimed_bindings and binding.optimizer_token not in (None, self._token):
            raise InvalidError(
                f"table {binding.name} holds one optimizer's state, and a later optimizer has replaced it:"
                " use one optimizer for the table, and step it for every loss"
            )

    def save_table_state(self, binding: Binding, has_state: bool = True) -> dict[str, Tensor]:
        """Returns the table's entry in the optimizer's `state_dict`. Its snapshot is empty before the first step."""
        if has_state:
            self._check_has_state(binding)
        # A hashed table's steps matter even without state, because rows expire by them.
        is_needed = (has_state or binding.rows is None) and binding.optimizer_token in (None, self._token)
        is_empty = not (is_needed and binding.is_declared and binding.get_table().steps)
        trainer_reference = weakref.ref(self)

        def load_snapshot(binding: Binding, snapshot: Tensor) -> None:
            if (trainer := trainer_reference()) is not None:
                trainer.load_table_state(binding, snapshot)

        return {"snapshot": _state.create_snapshot(binding, load_snapshot, is_empty)}

    def load_table_state(self, binding: Binding, snapshot: Tensor) -> None:
        """Restores rank 0's `snapshot` from `save_table_state`, and keeps the weights. Collective."""
        if binding.is_connected and binding.job._should_skip_collective():
            return
        if snapshot.numel():
            self._check_has_state(binding)
            _state.restore_optimizer_state(binding, snapshot)
            self._set_claimed(binding)
            self._started_bindings.add(binding)
        elif binding.is_declared and binding.optimizer_token in (None, self._token):
            _state.reset_optimizer_state(binding)
            self._started_bindings.discard(binding)

    def load_dense_state(self, binding: Binding, rule: UpdateRule, entry: dict[str, Any]) -> None:
        """Restores rank 0's `entry`, the state of a `torch.nn` module's weight, and keeps the weights. Collective."""
        if binding.job._should_skip_collective():
            return
        # A token of no optimizer makes `claim_tables` discard the table's state.
        self._claimed_bindings.discard(binding)
        binding.optimizer_token = object()
        self.claim_tables([(binding, rule, 0.0)])
        assign_dense_state(binding, rule, entry)
        binding.pending_snapshot = None
        self._started_bindings.add(binding)

    def _create_state_entry(self, binding: Binding) -> dict[str, Any]:
        # Torch's optimizers expect a step tensor in each entry when they are unpickled. The table counts the steps.
        return {"step": torch.zeros((), device="cpu"), "table": TableState(self, binding)}

    def restore_state_entries(self, optimizer: Optimizer) -> None:
        """Adds the tables' entries to `optimizer.state` again, after `load_state_dict` has replaced it."""
        for binding in self._started_bindings:
            optimizer.state[binding.parameter] = self._create_state_entry(binding)


class TableState:
    """A table's value in an optimizer's `state`. TorchRec's `KeyedOptimizer` calls its methods."""

    def __init__(self, trainer: TableTrainer, binding: Binding) -> None:
        self._trainer, self._binding = trainer, binding

    def state_dict(self) -> dict[str, Tensor]:
        return self._trainer.save_table_state(self._binding) if _state.are_tables_included() else {}

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        if _state.are_tables_included():
            self._trainer.load_table_state(self._binding, state_dict["snapshot"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_copied_state, (self._binding, self._trainer.save_table_state(self._binding)["snapshot"])


def _restore_copied_state(binding: Binding, snapshot: Tensor) -> None:
    """Restores the state of a pickled or copied optimizer in the copy of its table, where its next step finds it."""
    if snapshot.numel():
        _state.restore_optimizer_state(binding, snapshot)


def _attach_optimizer(binding: Binding, rule: UpdateRule, lr: float, should_reset: bool) -> None:
    """Gives the table the optimizer of `rule`, unless it has state for other settings of that kind. Collective."""
    table, settings = binding.get_table(), rule.create_settings(lr)
    table_settings = table.optimizer
    if table_settings is None or have_same_settings(settings, table_settings):
        table.set_optimizer(settings)
        if should_reset:
            _state.reset_optimizer_state(binding)
    elif should_reset or not table.steps or not table.state_len:
        binding.recreate_table(binding.name).set_optimizer(settings)
    elif settings.kind != table_settings.kind:
        raise MismatchError(
            f"table {binding.name} was loaded with the state of {table_settings}, and its optimizer is {settings}:"
            " load only its weights"
        )


def _raise_cleared_gradients(binding: Binding) -> NoReturn:
    binding.mark_gradients_consumed()
    raise InvalidError(
        f"the gradients of table {binding.name} were cleared between another optimizer's step and this one:"
        " pass torch's optimizers embersync.torch.dense_parameters(model), or call zero_grad last"
    )
