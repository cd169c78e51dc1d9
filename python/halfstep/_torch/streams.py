"""The CUDA stream that the core is to work on."""

import torch


def current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)
