"""A table's gradient averaged over ranks, as DistributedDataParallel averages dense gradients."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Ids
from ._binding import Binding
from ._gradient import Gradient, sum_gradients


def _compute_norm(values: Tensor, order: float) -> float:
    return float(torch.linalg.vector_norm(values, order)) if values.numel() else 0.0


def compute_gradient_norm(binding: Binding, order: float) -> float:
    """Returns the norm of the table's mean gradient. All ranks get the same value. Collective."""
    job, (ids, sums) = binding.job, sum_gradients(binding.gradients or [], binding.dim)
    if job.size == 1:
        return _compute_norm(sums, order)
    # Only rows that several ranks have are exchanged.
    all_ids, counts = np.unique(np.concatenate(job.all_gather(ids)), return_counts=True)
    shared_ids = all_ids[counts > 1]
    is_shared, rows = np.isin(ids, shared_ids), sums.numpy()
    shared_rows = np.zeros((len(shared_ids), binding.dim), np.float32)
    shared_rows[np.searchsorted(shared_ids, ids[is_shared])] = rows[is_shared]
    norms = [float(norm) for norm in job.all_gather(_compute_norm(torch.from_numpy(rows[~is_shared]), order))]
    norms.append(_compute_norm(torch.from_numpy(job.all_reduce(shared_rows)), order))
    return _compute_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), order) / job.size


def compute_mean_gradient(binding: Binding, gradients: list[Gradient]) -> tuple[Ids, Tensor]:
    """Returns the sorted ids that any rank's `gradients` have, and each one's mean gradient. Collective."""
    job, (ids, sums) = binding.job, sum_gradients(gradients, binding.dim)
    if job.size == 1:
        return ids, sums
    all_ids = np.unique(np.concatenate(job.all_gather(ids)))
    rows = np.zeros((len(all_ids), binding.dim), np.float32)
    rows[np.searchsorted(all_ids, ids)] = sums.numpy()
    return all_ids, torch.from_numpy(job.all_reduce(rows, "mean"))


def expand_gradient(binding: Binding, ids: Ids, rows: Tensor) -> Tensor:
    """Returns the gradient of all rows of a ranged table, from the `rows` of the distinct `ids`."""
    return rows.new_zeros(binding.rows or 0, binding.dim).index_copy_(0, torch.from_numpy(ids), rows)
