"""Embedding modules whose rows are stored in embersync's tables, and the optimizers that train them."""

from typing import TYPE_CHECKING

from ._clip import clip_grad_norm_
from ._convert import convert
from ._fields import FieldEmbedding
from ._modules import Embedding, EmbeddingBag, dense_parameters, pull
from ._optim import SGD, Adagrad, Adam, AdamW, Ftrl, RowwiseAdagrad, SparseAdam
from ._state import tables_left_out

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Embedding",
    "EmbeddingBag",
    "FieldEmbedding",
    "Ftrl",
    "RowwiseAdagrad",
    "SparseAdam",
    "clip_grad_norm_",
    "convert",
    "dense_parameters",
    "pull",
    "tables_left_out",
]

# These classes need TorchRec, which is optional, so they are not in `__all__` and are imported on first use.
if TYPE_CHECKING:
    from ._torchrec import EmbeddingBagCollection as EmbeddingBagCollection
    from ._torchrec import EmbeddingCollection as EmbeddingCollection
else:

    def __getattr__(name: str) -> type:
        if name not in ("EmbeddingBagCollection", "EmbeddingCollection"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _torchrec

        return getattr(_torchrec, name)
