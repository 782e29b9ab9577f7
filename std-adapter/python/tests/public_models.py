"""Small models in the styles of five public code bases, each with its training conventions. They use only torch.

Each class builds its optimizer in `prepare_training`, which runs after `convert`, and computes its loss for a seed.
"""

import torch
import torch.nn.functional as F
from torch import nn

BATCH_SIZE = 32


def generate_ids(sizes):
    """Returns skewed ids, so that some rows have no gradient for many steps, and a label that depends on them."""
    ids = (torch.rand(BATCH_SIZE, len(sizes)) ** 2 * torch.tensor(sizes)).long()
    return ids, (ids.sum(dim=1) % 2).float()


class Dlrm(nn.Module):
    """Sparse bags whose weights are replaced through `data`, under SGD with a scheduler."""

    sizes = (40, 7, 100)

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(size, 4, mode="sum", sparse=True) for size in self.sizes)
        self.bottom, self.top = nn.Linear(3, 4), nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, 1))

    def prepare_training(self):
        for bag, size in zip(self.bags, self.sizes, strict=True):
            bag.weight.data = (torch.rand(size, 4) * 2 - 1) / size**0.5
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
        return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)

    def compute_loss(self):
        (ids, labels), dense = generate_ids(self.sizes * 2), self.bottom(torch.randn(BATCH_SIZE, 3))
        offsets = torch.arange(0, 2 * BATCH_SIZE, 2)
        pooled = [bag(ids[:, index::3].flatten(), offsets) for index, bag in enumerate(self.bags)]
        vectors = torch.stack([dense, *pooled], dim=1)
        products = (vectors @ vectors.mT)[(slice(None), *torch.tril_indices(4, 4, -1))]
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([dense, products], dim=1)).squeeze(1), labels)


class SasRec(nn.Module):
    """An initialization loop that ignores errors, zeroed padding rows, and a penalty on the norm of a weight."""

    def __init__(self):
        super().__init__()
        self.items, self.positions = nn.Embedding(61, 8, padding_idx=0), nn.Embedding(6, 8, padding_idx=0)
        self.dropout, self.query, self.norm = nn.Dropout(0.2), nn.Linear(8, 8), nn.LayerNorm(8)

    def prepare_training(self):
        for parameter in self.parameters():
            try:
                nn.init.xavier_normal_(parameter.data)
            except Exception:
                continue
        self.items.weight.data[0, :] = 0
        self.positions.weight.data[0].zero_()
        return torch.optim.Adam(self.parameters(), lr=0.01, betas=(0.9, 0.98)), None

    def compute_loss(self):
        sequences, _ = generate_ids([61] * 6)
        history, targets, negatives = sequences[:, :-1], sequences[:, 1:], torch.randint(1, 61, (BATCH_SIZE, 5))
        rows = self.items(history)
        rows *= self.items.embedding_dim**0.5
        rows += self.positions(torch.arange(1, 6) * (history != 0))
        rows = self.dropout(rows)
        features = self.norm(rows + F.scaled_dot_product_attention(self.query(rows), rows, rows, is_causal=True))
        scores = [(features * self.items(ids)).sum(dim=-1)[targets != 0] for ids in (targets, negatives)]
        penalty = sum(torch.norm(parameter) for parameter in self.items.parameters())
        return F.softplus(-scores[0]).mean() + F.softplus(scores[1]).mean() + 0.01 * penalty


class FactorizationMachine(nn.Module):
    """All fields in one table, under Adam with coupled weight decay."""

    sizes = (30, 50, 4)

    def __init__(self):
        super().__init__()
        self.linear, self.factors = nn.Embedding(sum(self.sizes), 1), nn.Embedding(sum(self.sizes), 4)
        self.bias = nn.Parameter(torch.zeros(1))

    def prepare_training(self):
        nn.init.xavier_uniform_(self.factors.weight.data)
        return torch.optim.Adam(params=self.parameters(), lr=0.01, weight_decay=1e-3), None

    def compute_loss(self):
        ids, labels = generate_ids(self.sizes)
        ids = ids + ids.new_tensor([0, 30, 80])
        rows = self.factors(ids)
        interactions = (rows.sum(dim=1) ** 2 - (rows**2).sum(dim=1)).sum(dim=1) / 2
        return F.binary_cross_entropy_with_logits(self.linear(ids).sum(dim=(1, 2)) + self.bias + interactions, labels)


class DeepCtr(nn.Module):
    """Keeps its own references to the parameters that it penalizes, and builds its optimizer in its constructor."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict({"user": nn.Embedding(50, 4), "item": nn.Embedding(20, 4)})
        for table in self.tables.values():
            nn.init.normal_(table.weight, mean=0, std=0.1)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        self.penalized_parameters = list(self.tables.parameters())
        self.optimizer = torch.optim.Adagrad(self.parameters(), lr=0.05)
        self.to("cpu")

    def prepare_training(self):
        return self.optimizer, None

    def compute_loss(self):
        ids, labels = generate_ids([50, 20])
        rows = torch.cat([table(ids[:, index]) for index, table in enumerate(self.tables.values())], dim=1)
        penalty = sum(torch.sum(1e-2 * torch.square(parameter)) for parameter in self.penalized_parameters)
        return F.binary_cross_entropy_with_logits(self.layers(rows).squeeze(1), labels) + penalty


class LightGcn(nn.Module):
    """Propagates the concatenation of two whole tables over a graph, and penalizes the batch's rows."""

    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(30, 8), nn.Embedding(40, 8)
        self.graph = ((torch.rand(70, 70) < 0.1) / 7.0).to_sparse()

    def prepare_training(self):
        nn.init.normal_(self.users.weight, std=0.1)
        nn.init.normal_(self.items.weight, std=0.1)
        return torch.optim.Adam(self.parameters(), lr=0.01), None

    def compute_loss(self):
        layers = [torch.cat([self.users.weight, self.items.weight])]
        for _ in range(2):
            layers.append(torch.sparse.mm(self.graph, layers[-1]))
        users, items = torch.stack(layers).mean(dim=0).split([30, 40])
        user, positive, negative = generate_ids([30, 40, 40])[0].T
        penalty = self.users(user).norm().pow(2) + self.items(positive).norm().pow(2)
        return F.softplus((users[user] * (items[negative] - items[positive])).sum(dim=1)).mean() + 1e-3 * penalty


class LanguageModel(nn.Module):
    """A softmax head that is tied to a subclass of `Embedding`, under AdamW with `OneCycleLR`."""

    def __init__(self):
        super().__init__()
        self.head, self.words, self.hidden = nn.Linear(8, 50, bias=False), ScaledEmbedding(50, 8), nn.Linear(8, 8)
        self.head.weight = self.words.weight

    def prepare_training(self):
        nn.init.trunc_normal_(self.words.weight, std=0.2, a=-0.3, b=0.3)
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.1)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=100)

    def compute_loss(self):
        words, targets = generate_ids([50, 50])[0].T
        return F.cross_entropy(self.head(self.hidden(self.words(words)).tanh()), targets)


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)
