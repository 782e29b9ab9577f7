"""Matrix factorisation in PyTorch, on generated ratings.

    python matrix_factorisation.py
    torchrun --nproc-per-node 2 matrix_factorisation.py

The model has no dense parameters, so several ranks need no DistributedDataParallel.
"""

import torch
from torch import Tensor, nn

import embersync
import embersync.torch

USER_COUNT, ITEM_COUNT, LATENT_DIM, BATCH_SIZE, STEP_COUNT = 500, 200, 4, 512, 400


class Factorisation(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.users = embersync.torch.Embedding(USER_COUNT, dim, init=embersync.Normal(0.1))
        self.items = embersync.torch.Embedding(ITEM_COUNT, dim, init=embersync.Normal(0.1))

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        return (self.users(user) * self.items(item)).sum(dim=1)


def main() -> None:
    rank = embersync.connect().rank
    torch.manual_seed(0)
    true_factors = torch.randn(USER_COUNT + ITEM_COUNT, LATENT_DIM) / LATENT_DIM**0.25
    model = Factorisation(dim=8)
    optimizer = embersync.torch.Adam(model, lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)

    torch.manual_seed(1 + rank)
    for step in range(1, STEP_COUNT + 1):
        user, item = torch.randint(USER_COUNT, (BATCH_SIZE,)), torch.randint(ITEM_COUNT, (BATCH_SIZE,))
        loss = nn.functional.mse_loss(
            model(user, item), (true_factors[user] * true_factors[USER_COUNT + item]).sum(dim=1)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 100 == 0 and rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
