"""Initializers and optimizers. docs/tables.md has the update rules."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Constant:
    """Initializes all weights to `value`."""

    kind: ClassVar[str] = "constant"
    value: float = 0.0


@dataclass(frozen=True)
class Uniform:
    """Initializes weights uniformly between `low` and `high`."""

    kind: ClassVar[str] = "uniform"
    low: float
    high: float


@dataclass(frozen=True)
class Normal:
    """Initializes weights from a normal distribution with `mean` and standard deviation `std`."""

    kind: ClassVar[str] = "normal"
    std: float = 1.0
    mean: float = 0.0


@dataclass(frozen=True)
class Sgd:
    """Stochastic gradient descent. With `momentum`, every step updates every row.

    `nesterov` selects Nesterov momentum, as in `torch.optim.SGD`, and needs a `momentum` greater than 0.
    """

    kind: ClassVar[str] = "sgd"
    lr: float
    momentum: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class _AdagradSettings:
    lr: float
    eps: float = 1e-10
    initial_accumulator: float = 0.0


class Adagrad(_AdagradSettings):
    """Adagrad. A step updates only the rows that have a gradient."""

    kind = "adagrad"


class RowwiseAdagrad(_AdagradSettings):
    """Adagrad with one accumulator for the whole row."""

    kind = "rowwise-adagrad"


@dataclass(frozen=True)
class _AdamSettings:
    lr: float
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    nesterov: bool = False
    eps_corrected: bool = False


class Adam(_AdamSettings):
    """Dense Adam: every step updates every row, in time proportional to the rows that have a gradient.

    `weight_decay` is decoupled, as in AdamW. `eps_corrected` uses `eps` as `torch.optim.Adam` does.
    """

    kind = "adam"


class LazyAdam(_AdamSettings):
    """Adam that updates only the rows that have a gradient."""

    kind = "lazy-adam"


@dataclass(frozen=True)
class Ftrl:
    """FTRL-Proximal. A step updates only the rows that have a gradient."""

    kind: ClassVar[str] = "ftrl"
    lr: float
    l1: float = 0.0
    l2: float = 0.0
    lr_power: float = -0.5
    initial_accumulator: float = 0.1


Init = Constant | Uniform | Normal
Optimizer = Sgd | Adagrad | RowwiseAdagrad | Adam | LazyAdam | Ftrl
