"""The gradients of a table that are pending until an optimizer's step, and the detection of missing steps."""

from torch import Tensor

from .. import InvalidError
from . import _optimizer_registry
from ._gradient import Gradient, create_gradient, scale_gradients, sum_gradients

#: A table whose optimizer has never stepped raises once other optimizers have stepped this often with its gradients.
MAX_STEPS_BEFORE_FIRST_STEP = 128
# Gradients that are not cleared for this many steps of any optimizer are summed, which bounds their memory.
_MAX_STEPS_BEFORE_SUM = 128


class GradientBuffer:
    """The counterpart of a dense parameter's `grad`."""

    name: str
    dim: int

    def __init__(self) -> None:
        # As in torch, a step skips a gradient of None, and applies a zero gradient, which is [].
        self.gradients: list[Gradient] | None = None
        # Whether the parameter's `grad` reads as None, which makes a torch optimizer skip it.
        self.is_hidden = False
        # Whether `GradScaler` has unscaled the last backward pass. Two optimizers may hold the parameter.
        self.is_unscaled = False
        # Whether the table's optimizer has not consumed the last backward pass, and whether another optimizer that
        # holds the parameter has stepped since that pass.
        self.has_new_gradient = self.has_missed_step = False
        self.has_stepped = False
        self._last_step_count: int | None = None
        self._missed_step_count = 0
        # The step count of all optimizers when `gradients` last had one item.
        self._first_step_count = 0

    @property
    def parameter(self) -> Tensor:
        raise NotImplementedError

    def accumulate_gradient(self, gradient: Gradient) -> None:
        if self.is_hidden:
            # A step was interrupted, so `zero_grad` has not seen the previous gradients.
            self.is_hidden, self.gradients = False, None
        if not self.has_stepped:
            self._check_step_is_expected()
        step_count = _optimizer_registry.step_count
        if not self.gradients:
            self.gradients, self._first_step_count = [gradient], step_count
        elif step_count - self._first_step_count >= _MAX_STEPS_BEFORE_SUM:
            total = create_gradient(*sum_gradients(self.gradients, self.dim))
            self.gradients, self._first_step_count = [total, gradient], step_count
        else:
            self.gradients.append(gradient)
        self.has_new_gradient = True
        self.has_missed_step = self.is_unscaled = False

    def _check_step_is_expected(self) -> None:
        """Raises `InvalidError` if a training loop runs without this table."""
        last_step_count, self._last_step_count = self._last_step_count, _optimizer_registry.step_count
        if last_step_count in (None, self._last_step_count) or not self.has_new_gradient:
            return
        self._missed_step_count += 1
        if (self.has_missed_step and self.gradients is None) or self._missed_step_count >= MAX_STEPS_BEFORE_FIRST_STEP:
            raise InvalidError(
                f"table {self.name} gets gradients and other optimizers step, but its own optimizer has never stepped:"
                " call that optimizer's step(), or freeze the table"
            )
        if not _optimizer_registry.has_optimizer(self.parameter):
            raise InvalidError(
                f"table {self.name} gets gradients, but no optimizer holds it: pass its weight to one, or freeze it"
            )

    def mark_gradients_consumed(self) -> None:
        """Records that the table's optimizer has consumed the last backward pass."""
        self.has_new_gradient = self.has_missed_step = False

    def clear_gradients(self) -> None:
        """Sets the gradient to zero, unless it is None."""
        self.gradients = None if self.gradients is None else []

    def scale_gradients(self, factor: float) -> None:
        if self.gradients and factor != 1:
            self.gradients = scale_gradients(self.gradients, factor)
