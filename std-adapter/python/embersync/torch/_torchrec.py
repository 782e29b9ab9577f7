"""TorchRec's `EmbeddingBagCollection` and `EmbeddingCollection` on tables. Importing this module needs TorchRec."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torchrec.modules import embedding_modules
from torchrec.modules.embedding_configs import EmbeddingBagConfig, EmbeddingConfig
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from .. import Job
from ._jagged import JaggedCall, look_up_jagged
from ._lookup import is_traced
from ._modules import Embedding, EmbeddingBag
from ._private import has_module_hooks

_META = torch.device("meta")


class EmbeddingBagCollection(embedding_modules.EmbeddingBagCollection):
    """`torchrec.EmbeddingBagCollection` on tables, all of which it looks up in one native call.

    `embedding_bags` has an `embersync.torch.EmbeddingBag` for each table, so the `state_dict` keys are TorchRec's.
    Construction is collective.

    Args:
        tables: TorchRec's configs. Rows are float32 for any `data_type`. `use_virtual_table=True` selects a hashed
            table, which accepts any int64 id.
        is_weighted: Whether each id's row is multiplied by its weight in the input.
        device: The device of the tables' parameters.
        prefix: Precedes the name of each config in the name of its table.
        job: By default `embersync.connect()`.

    Raises:
        InvalidError: Another module has a table of the same name.

    Example:
        >>> config = torchrec.EmbeddingBagConfig(1000, 16, name="products")
        >>> features = torchrec.KeyedJaggedTensor(["products"], torch.tensor([7, 8, 9]), lengths=torch.tensor([2, 1]))
        >>> EmbeddingBagCollection([config])(features)["products"].shape
        torch.Size([2, 16])
    """

    def __init__(
        self,
        tables: list[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | None = None,
        *,
        prefix: str = "",
        job: Job | None = None,
    ) -> None:
        super().__init__(tables, is_weighted, _META)
        for config in tables:
            self.embedding_bags[config.name] = EmbeddingBag(
                mode=self.embedding_bags[config.name].mode,
                include_last_offset=True,
                **_get_table_arguments(config, device, prefix, job),
            )
        self._device = torch.device(device or torch.get_default_device())
        self.reset_parameters()

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Returns the pooled rows of each feature, as float32."""
        modules = list(self.embedding_bags.values())
        if not _can_batch_lookups(modules, EmbeddingBag, features):
            return super().forward(features)
        weights, modes = features.weights() if self._is_weighted else None, [module.mode for module in modules]
        # TorchRec's own loop computes the gradient of the weights, and rejects weights for a mean.
        if weights is not None and ((weights.requires_grad and torch.is_grad_enabled()) or "mean" in modes):
            return super().forward(features)
        rows = look_up_jagged(_create_call(modules, self._feature_names, modes, features, weights))
        return KeyedTensor(keys=self._embedding_names, values=rows, length_per_key=self._lengths_per_embedding)


class EmbeddingCollection(embedding_modules.EmbeddingCollection):
    """`torchrec.EmbeddingCollection` on tables, all of which it looks up in one native call.

    `embeddings` has an `embersync.torch.Embedding` for each table. Construction is collective.

    Args:
        tables: TorchRec's configs, all with the same `embedding_dim`; as for `EmbeddingBagCollection`.
        device: The device of the tables' parameters.
        need_indices: Whether each output has its ids as its `weights`.
        prefix: Precedes the name of each config in the name of its table.
        job: By default `embersync.connect()`.

    Raises:
        InvalidError: Another module has a table of the same name.

    Example:
        >>> config = torchrec.EmbeddingConfig(1000, 16, name="products")
        >>> features = torchrec.KeyedJaggedTensor(["products"], torch.tensor([7, 8, 9]), lengths=torch.tensor([2, 1]))
        >>> EmbeddingCollection([config])(features)["products"].values().shape
        torch.Size([3, 16])
    """

    def __init__(
        self,
        tables: list[EmbeddingConfig],
        device: torch.device | None = None,
        need_indices: bool = False,
        *,
        prefix: str = "",
        job: Job | None = None,
    ) -> None:
        super().__init__(tables, _META, need_indices)
        for config in tables:
            self.embeddings[config.name] = Embedding(**_get_table_arguments(config, device, prefix, job))
        self._device = torch.device(device or torch.get_default_device())
        self.reset_parameters()

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """Returns the float32 rows of each feature, with its lengths."""
        modules = list(self.embeddings.values())
        if is_traced() or not _can_batch_lookups(modules, Embedding, features):
            return super().forward(features)
        call = _create_call(modules, self._feature_names, [None] * len(modules), features, None)
        keys, id_counts = list(itertools.chain.from_iterable(call.key_indices)), features.length_per_key()
        # Unlike the views that `split` returns, these tensors can be modified in place.
        feature_rows = look_up_jagged(call).unsafe_split_with_sizes([id_counts[key] for key in keys])
        lengths = features.lengths().view(len(id_counts), call.batch_size).unbind()
        ids = call.values[: sum(id_counts)].split(id_counts) if self._need_indices else [None] * len(id_counts)
        names = itertools.chain.from_iterable(self._embedding_names_by_table)
        return {
            name: JaggedTensor(values=rows, lengths=lengths[key], weights=ids[key])
            for name, key, rows in zip(names, keys, feature_rows, strict=True)
        }


#: The class that replaces each of TorchRec's.
COLLECTION_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    embedding_modules.EmbeddingBagCollection: EmbeddingBagCollection,
    embedding_modules.EmbeddingCollection: EmbeddingCollection,
}


def _get_table_arguments(
    config: EmbeddingBagConfig | EmbeddingConfig, device: torch.device | None, prefix: str, job: Job | None
) -> dict[str, Any]:
    rows, name = None if config.use_virtual_table else config.num_embeddings, prefix + config.name
    return {"num_embeddings": rows, "embedding_dim": config.embedding_dim, "device": device, "name": name, "job": job}


def _can_batch_lookups(modules: list[Any], module_class: type[nn.Module], features: object) -> bool:
    """Whether one native call gives the result of calling each of `modules` with its part of `features`."""
    return (
        isinstance(features, KeyedJaggedTensor)
        and not features.variable_stride_per_key()
        and features.inverse_indices_or_none() is None
        and all(type(module) is module_class and module.padding_idx is None for module in modules)
        and not any(map(has_module_hooks, modules))
        # The native call passes through host memory.
        and not any(module._binding.is_on_device for module in modules)
        # A table can appear only once in a call.
        and 0 < len(modules) == len({module._binding for module in modules})
    )


def _create_call(
    modules: list[Any],
    feature_names: Iterable[list[str]],
    modes: list[str | None],
    features: KeyedJaggedTensor,
    weights: torch.Tensor | None,
) -> JaggedCall:
    index_by_key = {key: index for index, key in enumerate(features.keys())}
    return JaggedCall(
        [module._get_checked_binding() for module in modules],
        [[index_by_key[name] for name in names] for names in feature_names],
        modes,
        [module._reads_missing_as_zeros() for module in modules],
        features.values(),
        features.offsets(),
        weights,
        features.stride(),
    )
