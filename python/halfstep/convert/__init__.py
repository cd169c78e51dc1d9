"""Moves a run in from DeepSpeed, Megatron-LM, InternEvo or plain PyTorch.

Each reader loads masters, weights, moments, step counts, hyper-parameters and the loss scale into
a halfstep optimizer, or raises CheckpointError and changes nothing. It is collective over the
optimizer's ranks. No code from a file is run, and those libraries need not be installed.
"""

from halfstep.convert._deepspeed_fp16 import deepspeed_fp16
from halfstep.convert._deepspeed_zero import deepspeed_zero
from halfstep.convert._internevo import internevo
from halfstep.convert._megatron import megatron

__all__ = ["deepspeed_fp16", "deepspeed_zero", "internevo", "megatron"]
