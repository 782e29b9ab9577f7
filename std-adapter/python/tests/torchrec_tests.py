"""The collections, compared with TorchRec's. Only an environment with TorchRec can run this file, by its path."""

import copy

import pytest
import torch
import torchrec
from subprocesses import ROOT
from support import assert_same_weights, take_step
from torch import nn
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM
from torchrec.optim.keyed import KeyedOptimizerWrapper

import embersync
import embersync.torch as et

pytestmark = pytest.mark.usefixtures("job")

# The order differs from that of the tables, and no table uses one key.
KEYS = ["tag", "unused", "item", "history", "user"]


def generate_features(seed, batch_size=6, keys=KEYS, max_length=3):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(max_length + 1, (len(keys) * batch_size,), generator=generator, dtype=torch.int32)
    values = torch.randint(20, (int(lengths.sum()),), generator=generator)
    return KeyedJaggedTensor(keys, values, torch.rand(len(values), generator=generator), lengths)


def create_bag_configs(pooling=PoolingType.SUM, dims=(4, 8, 3)):
    """Returns a table with two features, and two tables that share one."""
    return [
        torchrec.EmbeddingBagConfig(20, dims[0], "products", feature_names=["item", "history"], pooling=pooling),
        torchrec.EmbeddingBagConfig(30, dims[1], "users", feature_names=["user", "tag"]),
        torchrec.EmbeddingBagConfig(20, dims[2], "tags", feature_names=["tag"], pooling=pooling),
    ]


def create_row_configs():
    return [
        torchrec.EmbeddingConfig(config.num_embeddings, 4, config.name, feature_names=config.feature_names)
        for config in create_bag_configs()
    ]


def assert_same_training(reference, model, compute_loss, create_optimizer=torch.optim.Adam):
    """Asserts that both modules have the same loss in each of several steps, and then the same weights."""
    losses = []
    for module in (reference, model):
        optimizer = create_optimizer(module.parameters(), lr=0.02)
        for seed in range(5):
            losses.append(compute_loss(module, seed))
            take_step(losses[-1], optimizer)
    torch.testing.assert_close(losses[5:], losses[:5], atol=1e-4, rtol=1e-5)
    assert_same_weights(reference, model, 1e-4)


@pytest.fixture
def forbid_module_calls(monkeypatch):
    """Fails a collection that calls the module of each table."""
    for module_class in (et.Embedding, et.EmbeddingBag):
        monkeypatch.setattr(module_class, "forward", lambda *_, **__: pytest.fail("a table's module was called"))


@pytest.mark.usefixtures("forbid_module_calls")
def test_dlrm_matches_after_conversion():
    configs = create_bag_configs(dims=(8, 8, 8))[:2]
    reference = DLRM(torchrec.EmbeddingBagCollection(configs), 5, [16, 8], [16, 1])
    model = et.convert(copy.deepcopy(reference))
    assert type(model.sparse_arch.embedding_bag_collection) is et.EmbeddingBagCollection

    def compute_loss(module, seed):
        dense_features = torch.randn(6, 5, generator=torch.Generator().manual_seed(seed))
        logits = module(dense_features, generate_features(seed)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, (dense_features[:, 0] > 0).float())

    assert_same_training(reference, model, compute_loss, torch.optim.Adagrad)


@pytest.mark.usefixtures("forbid_module_calls")
@pytest.mark.parametrize(
    ("pooling", "is_weighted"), [(PoolingType.SUM, False), (PoolingType.SUM, True), (PoolingType.MEAN, False)]
)
def test_bag_collection(pooling, is_weighted):
    reference = torchrec.EmbeddingBagCollection(create_bag_configs(pooling), is_weighted)
    collection = et.EmbeddingBagCollection(create_bag_configs(pooling), is_weighted)
    assert 0.15 < collection.state_dict()["embedding_bags.products.weight"].abs().max() <= 20**-0.5
    collection.load_state_dict(reference.state_dict())
    one_hot_features = KeyedJaggedTensor(KEYS, torch.arange(10), torch.ones(10), offsets=torch.arange(11))
    for features in (generate_features(0), generate_features(0, max_length=0), one_hot_features):
        torch.testing.assert_close(collection(features).to_dict(), reference(features).to_dict())
    assert_same_training(
        reference, collection, lambda module, seed: module(generate_features(seed)).values().cumsum(1).sin().sum()
    )


@pytest.mark.usefixtures("forbid_module_calls")
def test_row_collection():
    reference = torchrec.EmbeddingCollection(create_row_configs(), need_indices=True)
    collection = et.EmbeddingCollection(create_row_configs(), need_indices=True)
    collection.load_state_dict(reference.state_dict())
    outputs = [
        {key: (rows.values(), rows.lengths(), rows.weights()) for key, rows in module(generate_features(0)).items()}
        for module in (collection, reference)
    ]
    torch.testing.assert_close(*outputs)

    def compute_loss(module, seed):
        features = list(module(generate_features(seed)).values())
        return sum(rows.values().mul_(index + 1).sin().sum() for index, rows in enumerate(features))

    assert_same_training(reference, collection, compute_loss)


def test_learned_weights_and_variable_batch_sizes():
    reference = torchrec.EmbeddingBagCollection(create_bag_configs(), is_weighted=True)
    collection, weight_gradients = et.convert(copy.deepcopy(reference)), []

    def compute_loss(module, seed):
        features = generate_features(seed, batch_size=2)
        if seed % 2:
            features = KeyedJaggedTensor(
                *(KEYS, features.values(), features.weights(), features.lengths()),
                stride_per_key_per_rank=[[1], [2], [3], [2], [2]],
                inverse_indices=(KEYS, torch.tensor([[0, 0, 0], [0, 1, 1], [2, 1, 0], [1, 0, 1], [0, 0, 1]])),
            )
        else:
            features.weights().requires_grad_().register_hook(weight_gradients.append)
        return module(features).values().sin().sum()

    assert_same_training(reference, collection, compute_loss)
    torch.testing.assert_close(weight_gradients[3:], weight_gradients[:3], atol=1e-4, rtol=0)


def test_frozen_tables_and_hooks():
    reference = torchrec.EmbeddingBagCollection(create_bag_configs())
    reference.embedding_bags["users"].requires_grad_(False)
    collection = et.convert(copy.deepcopy(reference))
    assert_same_training(reference, collection, lambda module, seed: module(generate_features(seed)).values().sum())
    assert collection.embedding_bags["users"].table.steps == 0
    collection.embedding_bags["tags"].register_forward_hook(lambda module, arguments, output: output * 0)
    assert not collection(generate_features(0))["tag@tags"].any()


@pytest.mark.usefixtures("forbid_module_calls")
def test_a_bag_collection_compiles_to_one_graph():
    reference = torchrec.EmbeddingBagCollection(create_bag_configs(PoolingType.MEAN))

    def sum_outputs(module, values, offsets):
        return module(KeyedJaggedTensor(KEYS, values, offsets=offsets)).values().sin().sum()

    compiled = torch.compile(sum_outputs, backend="aot_eager", fullgraph=True, dynamic=True)

    def compute_loss(module, seed):
        features = generate_features(seed, batch_size=4 + seed)
        return (sum_outputs if module is reference else compiled)(module, features.values(), features.offsets())

    assert_same_training(reference, et.convert(copy.deepcopy(reference)), compute_loss)


@pytest.mark.parametrize("library", [torch.optim, et])
def test_keyed_optimizer_wrapper(library):
    reference = torchrec.EmbeddingBagCollection(create_bag_configs())
    collection = et.convert(copy.deepcopy(reference))

    def create_optimizer(module, library):
        return KeyedOptimizerWrapper(dict(module.named_parameters()), lambda params: library.Adagrad(params, lr=0.1))

    optimizers = create_optimizer(reference, torch.optim), create_optimizer(collection, library)
    for seed in range(3):
        for module, optimizer in zip((reference, collection), optimizers, strict=True):
            take_step(module(generate_features(seed)).values().sin().sum(), optimizer)
    assert_same_weights(reference, collection, 1e-5)


def test_a_virtual_table_is_hashed():
    config = torchrec.EmbeddingBagConfig(2**50, 4, "item", init_fn=nn.init.ones_, use_virtual_table=True)
    collection = et.EmbeddingBagCollection([config], prefix="ranker.")
    features = KeyedJaggedTensor(["item"], torch.tensor([-5, 2**62]), lengths=torch.tensor([1, 1]))
    take_step(collection(features).values()[0].sum(), torch.optim.SGD(collection.parameters(), lr=0.5))
    assert collection(features).values()[:, 0].tolist() == [0.5, 1]
    assert collection.embedding_bags["item"].table.name == "ranker.item"


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"keys": ["other"]}, KeyError, "item"),
        ({"values": torch.tensor([1, -2])}, embersync.OutOfRangeError, "id -2 is outside table item"),
        ({"values": torch.ones(2)}, TypeError, "values must be integers"),
        ({"lengths": torch.tensor([2, 1])}, embersync.InvalidError, "number of ids, 2"),
        ({"lengths": torch.tensor([3, -1])}, embersync.InvalidError, "must not decrease"),
        ({"stride": 3}, embersync.InvalidError, "2 bags and a batch size of 3"),
        ({"weights": torch.ones(3)}, embersync.InvalidError, "weights must have length 2, got 3"),
    ],
)
def test_invalid_features_are_rejected(arguments, error_type, message):
    collection = et.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(9, 4, "item")], is_weighted=True)
    valid_arguments = {"values": torch.tensor([1, 2]), "weights": torch.ones(2), "lengths": torch.tensor([1, 1])}
    with pytest.raises(error_type, match=message):
        collection(KeyedJaggedTensor(**{"keys": ["item"], **valid_arguments, **arguments}))


def test_the_examples_of_the_manual():
    namespace = {}
    for block in (ROOT / "docs/torchrec.md").read_text().split("```python\n")[1:]:
        exec(block.partition("```")[0], namespace)
    assert namespace["collection"].embedding_bags["products"].table.steps == 1
