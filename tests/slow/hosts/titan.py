"""torchtitan's small Llama on the CPU, built and stepped as its training engine does."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import parallelism_context
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.llama3 import build_model_config
from torchtitan.tools.utils import set_default_dtype

from halfstep.integrations._torchtitan import TitanOptimizers

TOKENS, STEPS = 16, 8
MAX_NORM = 1.0
# Each layer is a stage of its own, and each rank has two stages.
PIPELINE = {
    "pipeline_parallel_degree": 2,
    "pipeline_parallel_schedule": "Interleaved1F1B",
    "num_pp_microbatches": 2,
    "pipeline_parallel_module_fqns_per_model_part": [
        ["tok_embeddings"],
        ["layers.0"],
        ["layers.1"],
        ["norm", "lm_head"],
    ],
}
_contexts = {}


class CpuAttention(InnerAttention):
    """torchtitan's own attention kernels have no backward on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q, k, v, *, attention_metadata, **options):
        heads_first = (t.transpose(0, 1) for t in (q, k, v))
        mixed = F.scaled_dot_product_attention(*heads_first, is_causal=True, **options)
        return mixed.transpose(0, 1)


def adamw():
    return [AdamW.Config(pattern="norm", lr=2e-3, weight_decay=0.0), AdamW.Config(pattern=".*")]


def stock(entries=None):
    return OptimizersContainer.Config(optimizers=entries or adamw())


def ours(entries=None, **keywords):
    return TitanOptimizers.Config(optimizers=entries or adamw(), halfstep=keywords)


def loss_of(logits, labels):
    """Under tensor parallelism, each rank has a loss over its own part of the vocabulary."""
    return F.cross_entropy(logits.float(), labels % logits.shape[-1]), {}


def context_of(parallelism):
    """One for each layout, since DTensor's caches confuse equal meshes that FSDP tells apart."""
    parallelism_context.device_type = "cpu"  # With no accelerator, torchtitan assumes CUDA.
    topology = parallelism_context.DistributedTopology(dist.get_world_size())
    made = parallelism_context.ParallelismContext.from_config(parallelism, topology, dump_folder="")
    return _contexts.setdefault(repr(parallelism), made)


class Run:
    """`dtype` is the shards', and `compute` the one that FSDP gathers them in."""

    def __init__(self, container, dtype="float32", compute=None, **layout):
        parallelism = ParallelismConfig(**layout)
        self.context = context_of(parallelism)
        self.manager_class, self.manager_arguments = CheckpointManager, {}
        self.schedule, self.is_first, self.is_last = None, True, True
        self.build_model(parallelism, dtype, compute or dtype)
        schedule = LRSchedulersContainer.Config(warmup_steps=2, decay_type="cosine")
        self.optim = Optim.Config(
            optimizer=container, lr_scheduler=schedule, max_norm=MAX_NORM
        ).build(
            model_parts=self.parts,
            parallelism_context=self.context,
            training_steps=STEPS,
            pp_has_last_stage=self.is_last,
        )
        self.container, self.step = self.optim.optimizers, 0

    def build_model(self, parallelism, dtype, compute):
        config = build_model_config("debugmodel", parallelism=parallelism, seq_len=TOKENS)
        del config.layers[2:]
        for layer in config.layers:
            layer.attention.inner_attention = CpuAttention.Config()
        with (
            self.context.activate_spmd(),
            torch.device("meta"),
            set_default_dtype(getattr(torch, dtype)),
        ):
            model = config.build()
        # The CPU has no bfloat16 matrix product with a float32 result, for a wider reduction.
        arguments = {
            "parallelism_context": self.context,
            "training": TrainingConfig(
                dtype=dtype, mixed_precision_param=compute, mixed_precision_reduce=compute
            ),
            "parallelism": parallelism,
            "local_compile_regions": [],
            "activation_remat": None,
            "dump_folder": "",
        }
        if self.context.pp_enabled:
            self.schedule, self.parts, self.is_first, self.is_last = model.pipeline(
                device=torch.device("cpu"), model_config=config, loss_fn=loss_of, **arguments
            )
        else:
            self.parts = [model.parallelize(**arguments)]
        torch.manual_seed(0 if self.context.dp_replicate_enabled else dist.get_rank())
        with self.context.activate_spmd(), torch.no_grad():
            for part in self.parts:
                part.to_empty(device="cpu")
                part.init_weights()
        for module in (module for part in self.parts for module in part.modules()):
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo lacks PREMUL_SUM.
        self.params = {name: p for part in self.parts for name, p in part.named_parameters()}

    def backward(self, weight=1.0):
        is_own = self.context.dp_enabled
        generator = torch.Generator().manual_seed(2 * self.step + is_own * dist.get_rank())
        rows = torch.randint(2048, (2, TOKENS + 1), generator=generator)
        positions = {"positions": torch.arange(TOKENS)}
        with self.context.activate_spmd():
            if self.schedule is None:
                loss, _ = loss_of(self.parts[0](rows[0, :-1], **positions), rows[0, 1:])
                (loss * weight).backward()
                return loss.detach()
            losses = []
            self.schedule.step(
                arg_mbs=[(row[:-1],) for row in rows] if self.is_first else None,
                kwarg_mbs=[positions for _ in rows],
                target_mbs=[row[1:] for row in rows] if self.is_last else None,
                losses=losses if self.is_last else None,
                return_outputs=False,
            )
            return sum(losses, torch.zeros(())).detach()

    def update(self, loss):
        self.step += 1
        return float(self.optim.step(loss, current_step=self.step))

    def train(self, steps):
        """Returns the norms from before torchtitan's clip."""
        norms = []
        for _ in range(steps):
            self.optim.zero_grad()
            norms.append(self.update(self.backward()))
        return norms

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def manager(self, folder, **options):
        config = self.manager_class.Config(
            interval=1, keep_latest_k=0, initial_load_model_only=False, **options
        )
        return config.build(
            model_parts=self.parts,
            optimizers=self.container,
            lr_schedulers=self.optim.lr_schedulers,
            ema=None,
            extra_states={"train_state": self},
            sd_adapter=None,
            base_folder=str(folder),
            **self.manager_arguments,
        )

    def save(self, folder, **options):
        manager = self.manager(folder, **options)
        assert manager.save(self.step)
        manager.close()
        dist.barrier()

    def load(self, folder):
        assert self.manager(folder).load()
        return self

    def state(self):
        """Copies of this rank's part of each master and moment, in float32, and the settings."""
        found = {}
        for opt in self.container:
            for group in opt.param_groups:
                for name, p in zip(group["param_names"], group["params"], strict=True):
                    if isinstance(self.container, TitanOptimizers):
                        own = {"master": opt.master(p).to_local(), **opt.moments(p)}
                    else:
                        own = {"master": p, **opt.state[p]}
                        own = {k: v.detach().to_local().clone() for k, v in own.items() if v.dim()}
                    own["step"] = torch.tensor(float(opt.state[p]["step"]))
                    own["lr"] = torch.tensor(group["lr"], dtype=torch.float64)
                    found |= {(name, key): value for key, value in own.items()}
        return found
