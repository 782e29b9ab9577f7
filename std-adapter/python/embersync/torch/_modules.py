"""`Embedding` and `EmbeddingBag`."""

from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .. import InvalidError, Job, Normal
from .._settings import Init
from ._lookup import LookupCall, look_up_bags, look_up_rows, look_up_together
from ._private import has_module_hooks
from ._proxy import ProxyParameter
from ._table_module import TableModule, check_supported

_Module = TypeVar("_Module", bound=TableModule)
STANDARD_NORMAL = Normal(1.0)


class Embedding(TableModule, nn.Embedding):  # type: ignore[misc]
    """`torch.nn.Embedding` on a table. Construction is collective.

    Args:
        num_embeddings: The number of rows. With None the table is hashed: any int64 is an id, only written rows take
            memory, and in `eval()` mode an id without a row reads as zeros.
        embedding_dim: The number of weights in a row.
        padding_idx: An id whose row starts at zero and gets no gradient from lookups.
        sparse: Ignored: the optimizer decides which rows are updated.
        dtype: The type of the output. Rows are stored as float32.
        name: The table's name; by default the module's path in its model when it is first used.
        init: The row initializer. Until the first use, `torch.nn.init` on `weight` sets it too.
        min_count: In a hashed table, an id gets a row once it has had a gradient in this many steps. Until then it
            reads as zeros.
        ttl_steps: In a hashed table, a row is removed after this many steps of the table without a gradient.
        max_rows: In a hashed table, rows beyond this number are removed, least recently updated first.
        storage: "cpu", or "cuda" or "cuda:N" to keep the table and its optimizer on a GPU, with the same results.
        job: By default `embersync.connect()`.

    Raises:
        InvalidError: A size or `padding_idx` is out of range, a live module has `name`, or `padding_idx` is
            combined with `ttl_steps` or `max_rows`.
        NotImplementedError: `max_norm` or `scale_grad_by_freq` is set.

    Example:
        >>> items = embersync.torch.Embedding(None, 64)
        >>> items(torch.tensor([-7, 2**40])).shape
        torch.Size([2, 64])
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        name: str | None = None,
        init: Init = STANDARD_NORMAL,
        min_count: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
        storage: str | torch.device = "cpu",
        job: Job | None = None,
    ) -> None:
        self._bind_table(locals())
        self.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        name: str | None = None,
        storage: str | torch.device = "cpu",
        job: Job | None = None,
    ) -> "Embedding":
        """Returns a module with a copy of rank 0's matrix `embeddings`, which is not trained if `freeze` is set."""
        return _from_pretrained(**locals())

    def to_torch(self) -> nn.Embedding:
        """Returns a `torch.nn.Embedding` with a copy of the weights. A hashed table raises `NotImplementedError`."""
        return nn.Embedding.from_pretrained(self._pull_all_weights(), not self.weight.requires_grad, self.padding_idx)

    def forward(self, input: Tensor | ArrayLike) -> Tensor:
        """Returns a row for each id in `input`, on its device. An id outside the table raises `OutOfRangeError`."""
        return look_up_rows(self._get_checked_binding(), input, self._reads_missing_as_zeros())

    def _create_lookup_call(self, input: Tensor | ArrayLike) -> LookupCall:
        return LookupCall(self._get_checked_binding(), input, missing_as_zeros=self._reads_missing_as_zeros())


class EmbeddingBag(TableModule, nn.EmbeddingBag):  # type: ignore[misc]
    """`torch.nn.EmbeddingBag` on a table. Construction is collective.

    Args:
        mode: "sum" or "mean"; "max" raises `NotImplementedError`.
        include_last_offset: Whether `offsets` ends with the number of ids.
        padding_idx: An id that is excluded from its bag.

    The other arguments and the errors are those of `Embedding`.

    Example:
        >>> tags = embersync.torch.EmbeddingBag(None, 16, mode="sum")
        >>> tags(torch.tensor([-7, 2**40, 3]), offsets=torch.tensor([0, 2])).shape
        torch.Size([2, 16])
    """

    mode: Literal["sum", "mean"]

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: Literal["sum", "mean"] = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        name: str | None = None,
        init: Init = STANDARD_NORMAL,
        min_count: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
        storage: str | torch.device = "cpu",
        job: Job | None = None,
    ) -> None:
        check_supported("mode", mode, "sum", "mean")
        self._bind_table(locals())
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: Literal["sum", "mean"] = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        *,
        name: str | None = None,
        storage: str | torch.device = "cpu",
        job: Job | None = None,
    ) -> "EmbeddingBag":
        """Returns a module with a copy of rank 0's matrix `embeddings`, which is not trained if `freeze` is set."""
        return _from_pretrained(**locals())

    def to_torch(self) -> nn.EmbeddingBag:
        """Returns a `torch.nn.EmbeddingBag` with a copy of the weights. A hashed table raises `NotImplementedError`."""
        settings = {name: getattr(self, name) for name in ("mode", "include_last_offset", "padding_idx")}
        return nn.EmbeddingBag.from_pretrained(self._pull_all_weights(), not self.weight.requires_grad, **settings)

    def forward(
        self,
        input: Tensor | ArrayLike,
        offsets: Tensor | ArrayLike | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """Returns a pooled row for each bag: each row of a 2-D `input`, or each range from one of `offsets` on."""
        binding, missing_as_zeros = self._get_checked_binding(), self._reads_missing_as_zeros()
        return look_up_bags(
            binding, input, offsets, per_sample_weights, self.mode, self.include_last_offset, missing_as_zeros
        )

    def _create_lookup_call(
        self, input: Tensor | ArrayLike, offsets: Tensor | ArrayLike | None = None, weights: Tensor | None = None
    ) -> LookupCall:
        binding, missing_as_zeros = self._get_checked_binding(), self._reads_missing_as_zeros()
        return LookupCall(binding, input, offsets, weights, self.mode, self.include_last_offset, None, missing_as_zeros)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _from_pretrained(cls: type[_Module], embeddings: Tensor, freeze: bool, **arguments: Any) -> _Module:
    if embeddings.dim() != 2:
        raise InvalidError(f"embeddings must have two dimensions, not {embeddings.dim()}")
    return cls(*embeddings.shape, _weight=embeddings, **arguments).requires_grad_(not freeze)


def pull(*calls: tuple[Any, ...]) -> list[Tensor]:
    """Returns `[module(*arguments) for module, *arguments in calls]`, in one round trip.

    Args:
        *calls: Each has a module, and then the arguments of its call. A module that appears twice needs a second
            round trip.

    Raises:
        TypeError: A module overrides `forward`.
        NotImplementedError: A module has hooks.

    Example:
        >>> user_rows, tag_rows = embersync.torch.pull((users, user_ids), (tags, tag_ids, offsets))
    """
    return look_up_together([_check_plain_module(call[0])._create_lookup_call(*call[1:]) for call in calls])


def _check_plain_module(module: nn.Module) -> Any:
    """Returns `module`. Raises if it overrides `forward` or has hooks."""
    # The class that defines a module's `forward` must be the one that describes its lookup.
    forward_type = next((base for base in type(module).__mro__ if "forward" in vars(base)), object)
    if "_create_lookup_call" not in vars(forward_type):
        raise TypeError(f"pull needs the unmodified forward of Embedding or EmbeddingBag: call {type(module).__name__}")
    if has_module_hooks(module):
        raise NotImplementedError("pull would not run a module's hooks: call that module")
    return module


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """Returns `model.parameters()` without those of the tables.

    Example:
        >>> optimizer = torch.optim.RMSprop(embersync.torch.dense_parameters(model))
    """
    return (parameter for parameter in model.parameters() if not isinstance(parameter, ProxyParameter))
