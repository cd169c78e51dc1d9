"""Loads optimizer checkpoints of DeepSpeed, Megatron-LM and InternEvo into halfstep.

Each function loads the master weights, moments, step counts, hyperparameters and loss scale into a
`halfstep.AdamW` or `halfstep.Adam`, and sets the model's weights from the master weights. All ranks
must call it. If the checkpoint does not fit, all ranks raise `CheckpointError` and nothing changes.
The library that wrote the checkpoint need not be installed, and no code from a file is run.
"""

from halfstep.convert._deepspeed_fp16 import deepspeed_fp16
from halfstep.convert._deepspeed_zero import deepspeed_zero
from halfstep.convert._internevo import internevo
from halfstep.convert._megatron import megatron

__all__ = ["deepspeed_fp16", "deepspeed_zero", "internevo", "megatron"]
