"""Matrix factorisation with NumPy alone, on generated ratings.

python numpy_factorisation.py
embersync launch --workers 2 --servers 2 -- python numpy_factorisation.py
"""

import numpy as np

import embersync

USER_COUNT, ITEM_COUNT, LATENT_DIM, BATCH_SIZE, STEP_COUNT = 500, 200, 4, 512, 400


def main() -> None:
    true_factors = np.random.default_rng(0).normal(size=(USER_COUNT + ITEM_COUNT, LATENT_DIM)) / LATENT_DIM**0.25
    with embersync.connect() as job:
        optimizer, init = embersync.Adam(lr=0.03), embersync.Normal(0.1)
        users = job.table("users", dim=8, rows=USER_COUNT, optimizer=optimizer, init=init)
        items = job.table("items", dim=8, rows=ITEM_COUNT, optimizer=optimizer, init=init)
        generator = np.random.default_rng(1 + job.rank)
        for step in range(1, STEP_COUNT + 1):
            user_ids, item_ids = (
                generator.integers(USER_COUNT, size=BATCH_SIZE),
                generator.integers(ITEM_COUNT, size=BATCH_SIZE),
            )
            ratings = (true_factors[user_ids] * true_factors[USER_COUNT + item_ids]).sum(axis=1)

            user_rows, item_rows = job.pull((users, user_ids), (items, item_ids))
            error = (user_rows * item_rows).sum(axis=1) - ratings
            users.push(user_ids, error[:, None] * item_rows / BATCH_SIZE)
            items.push(item_ids, error[:, None] * user_rows / BATCH_SIZE)
            job.step()

            if step % 100 == 0:
                loss = job.all_reduce(np.mean(error**2), "mean")
                if job.rank == 0:
                    print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
