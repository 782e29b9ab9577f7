"""The live optimizers of this process, which torch does not track."""

import gc
import threading
import weakref

from torch import Tensor
from torch.optim import Optimizer

_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_lock = threading.Lock()

#: Changes whenever any optimizer steps.
step_count = 0


def record_step() -> None:
    global step_count
    step_count += 1


def register_optimizer(optimizer: Optimizer) -> None:
    with _lock:
        _optimizers.add(optimizer)


def list_optimizers() -> list[Optimizer]:
    with _lock:
        return list(_optimizers)


def find_optimizers(parameter: Tensor) -> list[Optimizer]:
    """Returns the registered optimizers that hold `parameter`."""
    return [
        optimizer
        for optimizer in list_optimizers()
        if any(other is parameter for group in optimizer.param_groups for other in group["params"])
    ]


def has_optimizer(parameter: Tensor) -> bool:
    """Whether any optimizer holds `parameter`. A negative result is slow, because it searches the heap."""
    if find_optimizers(parameter):
        return True
    # An optimizer is not registered if it was built before this package was imported.
    for instance in gc.get_objects():
        if issubclass(type(instance), Optimizer) and "param_groups" in vars(instance):
            register_optimizer(instance)
    return bool(find_optimizers(parameter))
