"""The step of tables whose gradients are on their GPU."""

from collections.abc import Sequence

import torch

from .. import Job, Table, _native
from ._device_lookup import DeviceGradient
from ._gradient import Gradient, convert_to_host, sum_gradients
from ._private import get_raw_stream


def push_and_step(job: Job, pushes: Sequence[tuple[Table, float, list[Gradient]]]) -> None:
    """Steps the tables of `pushes` with their learning rates and gradients. Collective.

    The tables whose gradients are all on their GPU are stepped there, and then the others on the host.
    """
    if not job._has_device_tables:
        job._native.push_and_step(pushes)  # type: ignore[arg-type]
        return
    device_gradients, host_pushes = [], []
    for table, lr, gradients in pushes:
        on_device = [(gradient, lr) for gradient in gradients if isinstance(gradient, DeviceGradient)]
        if on_device and len(on_device) == len(gradients):
            device_gradients += on_device
        else:
            host_pushes.append((table, lr, convert_to_host(gradients)))
    if device_gradients:
        parts = [(gradient.lookup.selection, gradient.describe_rows(), lr) for gradient, lr in device_gradients]
        _native.step_on_device(job._native, get_raw_stream(device_gradients[0][0].lookup.storage.device), parts)
        if not host_pushes:
            return
        # The step on the host waits for the GPU anyway, and must not be applied if the GPU rejects its part.
        _native.synchronize_device(job._native)
    job._native.push_and_step(host_pushes)


def has_overflowed(gradients: Sequence[Gradient], dim: int) -> bool:
    """Whether the norm of the sum of `gradients`, which have rows of `dim` floats, is not finite."""
    on_device = [gradient for gradient in gradients if isinstance(gradient, DeviceGradient)]
    if on_device and len(on_device) == len(gradients):
        # No sum of rows this small overflows, so only an actual overflow needs a copy to the host.
        norm = sum(torch.linalg.vector_norm(gradient.get_rows()) for gradient in on_device)
        if norm < 1e9:
            return False
    return not sum_gradients(gradients, dim)[1].norm().isfinite()
