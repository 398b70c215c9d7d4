"""What differs on a GPU.

There, small work costs its kernel launches and its waits for the device, not its arithmetic. So
some ops have a second method, which computes more and launches less.
"""

import torch
from torch import Tensor


def is_gpu(device: torch.device) -> bool:
    """Tests and benchmarks replace this, to run a GPU's methods on a CPU."""
    return device.type == "cuda"


def prefers_few_launches(device: torch.device) -> bool:
    """Compiled code does not: the compiler fuses the small steps itself."""
    return is_gpu(device) and not torch.compiler.is_compiling()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `.to(device)`, but without waiting for the GPU's queue to empty.

    Ordinary memory has been read by the time this returns. A copy that would be read later, when
    its source may have changed, still waits: one from pinned memory, or one into a CUDA graph.
    """
    if not prefers_few_launches(device):
        return tensor.to(device)
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return tensor.to(device, non_blocking=not (is_capturing or tensor.is_pinned()))
