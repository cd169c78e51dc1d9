"""verl's FSDP engine with a tiny Llama, on the CPU or a GPU."""

import sys
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform

from ranks import HAS_GPU


class PlatformCPU(PlatformCUDA):
    """verl has no platform for the CPU. torch copies what it moves between "cpu" and "cpu:0"."""

    device_name = "cpu"
    device_module = mock.Mock(wraps=torch.cuda, mem_get_info=lambda: (0, 0))

    def current_device(self):
        return torch.device("cpu", 0)


if not HAS_GPU:
    set_platform(PlatformCPU())
# verl tries to import each of its engines, and the check peers installs a part of Megatron.
sys.modules["megatron"] = None

from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig  # noqa: E402
from verl.workers.engine.fsdp import FSDPEngineWithLMHead  # noqa: E402

DEVICE = "cuda" if HAS_GPU else "cpu"
CLIP = 0.25


def write_config(folder):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)


class Engine(FSDPEngineWithLMHead):
    def __init__(self, folder, strategy, dtype, impl, name="AdamW", compute=None, **overrides):
        model = HFModelConfig(
            path=str(folder),
            load_tokenizer=False,
            use_remove_padding=False,
            enable_gradient_checkpointing=False,
            override_config={"attn_implementation": "eager"},
        )
        engine = FSDPEngineConfig(
            strategy=strategy,
            model_dtype=dtype,
            mixed_precision={"param_dtype": compute or dtype},
            use_torch_compile=False,
        )
        optimizer = FSDPOptimizerConfig(
            optimizer=name,
            optimizer_impl=impl,
            lr=1e-2,
            betas=[0.9, 0.95],
            clip_grad=CLIP,
            lr_warmup_steps=2,
            zero_indexed_step=False,
            override_optimizer_config=overrides or None,
        )
        super().__init__(model, engine, optimizer, CheckpointConfig())
        self.initialize()
        if self.scaler is not None:
            self.scaler = ShardedGradScaler(DEVICE, init_scale=1024)
        self.params = list(self.module.parameters())

    def _build_module(self):
        """verl's own loads the weights in a way that needs an older transformers."""
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(self.model_config.hf_config).bfloat16()
        return model.float() if self.engine_config.model_dtype == "fp32" else model

    def _build_fsdp_module(self, module):
        if HAS_GPU or self.engine_config.strategy == "fsdp2":
            return super()._build_fsdp_module(module)
        # verl's call has sync_module_states, which needs a GPU.
        return FullyShardedDataParallel(module, device_id=torch.device("cpu"))

    def backward(self, seed, weight=1.0):
        self.optimizer_zero_grad()
        generator = torch.Generator().manual_seed(2 * seed + dist.get_rank())
        tokens = torch.randint(64, (2, 8), generator=generator, device="cpu").to(DEVICE)
        loss = self.module(tokens, labels=tokens, use_cache=False).loss * weight
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()

    def train(self, seed, weight=1.0):
        self.backward(seed, weight)
        norm = self.optimizer_step()
        self.lr_scheduler_step()
        return norm
