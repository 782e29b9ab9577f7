"""`FieldEmbedding`: many embeddings of one width, with the per-call overhead of one."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .. import InvalidError, Job
from .._arrays import Ids
from .._settings import Init
from ._field_sizes import check_field_sizes
from ._lookup import LookupCall, look_up_fields, to_field_table_ids
from ._modules import STANDARD_NORMAL, Embedding
from ._table_module import FIXED_ARGUMENTS, OUTPUT_DTYPES, check_supported


class FieldEmbedding(Embedding):
    """An `Embedding` for each of `sizes`, concatenated in one table. The last dimension of the ids is the field.

    Autograd tracks one tensor instead of one per field, and `torch.nn.init` treats the fields as one matrix.

    Args:
        sizes: The number of rows of each field. Every load compares them with the saved sizes.
        embedding_dim: The number of weights in a row.

    The keyword arguments are those of `Embedding`.

    Raises:
        InvalidError: `sizes` is empty, or has a size under 1.

    Example:
        >>> fields = embersync.torch.FieldEmbedding([1000, 50, 7], 16)
        >>> fields(torch.tensor([[999, 0, 6]])).shape
        torch.Size([1, 3, 16])
    """

    def __init__(
        self,
        sizes: Iterable[int],
        embedding_dim: int,
        *,
        device: torch.device | str | int | None = None,
        name: str | None = None,
        init: Init = STANDARD_NORMAL,
        storage: str | torch.device = "cpu",
        job: Job | None = None,
    ) -> None:
        sizes = tuple(map(operator.index, sizes))
        if min(sizes, default=0) < 1:
            raise InvalidError(f"sizes must have at least one field, each of size >= 1, got {sizes}")
        arguments = {"num_embeddings": sum(sizes), "embedding_dim": embedding_dim, "norm_type": 2.0, **FIXED_ARGUMENTS}
        self._bind_table(
            {**arguments, "device": device, "name": name, "init": init, "storage": storage, "job": job}, sizes
        )
        self.sizes = sizes

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        embeddings: Iterable[Tensor],
        freeze: bool = True,
        *,
        name: str | None = None,
        storage: str | torch.device = "cpu",
        job: Job | None = None,
    ) -> "FieldEmbedding":
        """Returns a module with a copy of rank 0's `embeddings`, which has a matrix for each field."""
        embeddings = list(embeddings)
        shapes = [tuple(field.shape) for field in embeddings]
        if len({shape[1:] for shape in shapes}) != 1 or len(shapes[0]) != 2:
            raise InvalidError(f"embeddings must be matrices of one width, got the shapes {shapes[:8]}")
        weights = torch.cat(embeddings)
        check_supported("the weights' dtype", weights.dtype, *OUTPUT_DTYPES)
        module = cls(
            [rows for rows, _ in shapes], weights.shape[1], device=weights.device, name=name, storage=storage, job=job
        )
        with module._binding.release_name_on_error():
            module.weight.copy_(weights)
        return module.to(weights.dtype).requires_grad_(not freeze)

    def to_torch(self) -> nn.ModuleList:  # type: ignore[override]
        """Returns a `torch.nn.Embedding` for each field, with a copy of its weights."""
        fields, freeze = self._pull_all_weights().split_with_sizes(self.sizes), not self.weight.requires_grad
        return nn.ModuleList(nn.Embedding.from_pretrained(field.clone(), freeze) for field in fields)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.sizes, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Does nothing: `_load_from_state_dict` has compared the sizes before loading any row."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        saved_sizes = state.get(prefix + "_extra_state", self.get_extra_state()).tolist()
        check_field_sizes(self._binding.name, self.sizes, saved_sizes)
        super()._load_from_state_dict(state, prefix, *arguments)

    def forward(self, input: Tensor | ArrayLike) -> Tensor:
        """Returns a row for each id in `input`. An id outside its field raises `OutOfRangeError`."""
        return look_up_fields(self._get_checked_binding(), input, self.sizes)

    def _create_lookup_call(self, input: Tensor | ArrayLike) -> LookupCall:
        return LookupCall(self._get_checked_binding(), input, field_sizes=self.sizes)

    def _to_table_ids(self, ids: Tensor | ArrayLike) -> Ids:
        return to_field_table_ids(ids, self.sizes)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, fields={len(self.sizes)}"
