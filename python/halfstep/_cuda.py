"""What the CUDA back end needs of torch: its current stream and its allocator."""

import torch
from torch import Tensor


def current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def allocate(size: int, index: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", index))
