"""Megatron's real float16 optimizer steps alike patched and unpatched."""

import importlib
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from peers import CpuAsCuda
from twins import INTERVAL, SCALE, Model, check_declined, check_everything_happened, check_twins

from ranks import my_group, on_ranks, rank


class Run:
    """Both ranks hold parts of one model. `groups` has the ranks of each member of a chain."""

    def __init__(self, dtype=torch.float16, main_grad=None, groups=(), stub=False, **settings):
        from megatron.core import optimizer as peer
        from megatron.core.optimizer.grad_scaler import DynamicGradScaler

        self.model, self.main_grad, self.timers = Model(dtype), main_grad, mock.MagicMock()
        self.model.bias.data = self.model.bias.data.float()
        fp16 = dtype == torch.float16
        usual = {"fp16": fp16, "bf16": not fp16, "clip_grad": 1.0, "timers": self.timers}
        config = peer.OptimizerConfig(**(usual | settings))

        def member(param_groups, ranks):
            adam = torch.optim.AdamW(param_groups, lr=1e-2) if param_groups else None
            scaler = DynamicGradScaler(SCALE, 1.0, 2.0, 0.5, INTERVAL, 1) if fp16 else None
            opt = peer.Float16OptimizerWithFloat16Params(adam, config, scaler, None)
            opt.grad_stats_parallel_group, opt.tp_group = ranks, dist.group.WORLD
            if not adam:
                opt.state_dict = dict  # The peer's own raises.
            return opt

        if groups:
            pairs = zip(self.model.groups(), groups, strict=True)
            members = [member([group], ranks) for group, ranks in pairs]
            self.opt = peer.ChainedOptimizer(members + [member([], groups[0])] * stub)
        else:
            self.opt = member(self.model.groups(), dist.group.WORLD)

    def step(self, step, event):
        self.opt.zero_grad()
        self.opt.scale_loss(self.model(step, event)).backward()
        # As Megatron's DDP does.
        for param in self.model.parameters() if self.main_grad else [self.model.bias]:
            gradient = torch.zeros_like(param) if param.grad is None else param.grad
            param.main_grad = gradient.float() if self.main_grad == torch.float32 else gradient
            param.grad = None
        self.timers.reset_mock()
        stepped, norm, zeros = self.opt.step()
        return {
            "skipped": not stepped,
            "norm": norm,
            "zeros": zeros,
            "scale": float(self.opt.get_loss_scale()),
            "gradients": [p.grad for group in self.opt.param_groups for p in group["params"]],
            "timers": str(self.timers.mock_calls),
        }


@on_ranks(2)
def test_float16_optimizer():
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda function: function  # Megatron names it on import.
    peer = importlib.import_module("megatron.core.optimizer")
    with CpuAsCuda():
        check_alone()
        check_chained()
        check_declines(peer)


def check_alone():
    check_everything_happened(check_twins("fp16", Run))
    check_twins("one rank patched", Run, patched=rank() == 0)
    check_twins("fp16 main_grad", partial(Run, main_grad=torch.float16))
    check_twins("fp32 main_grad", partial(Run, main_grad=torch.float32))
    check_twins("no clipping", partial(Run, clip_grad=0.0))
    counting = partial(Run, main_grad=torch.float16, log_num_zeros_in_grad=True)
    assert check_twins("zeros", counting, "m")[0]["zeros"] == 31 * 3
    # Without a scaler the peer makes no check, and the patch adds none.
    bf16 = partial(Run, torch.bfloat16)
    assert not check_twins("bf16", bf16, "LsmnL")[3]["skipped"]
    check_twins("bf16, fp32 main_grad", partial(bf16, torch.float32), "Lsm")
    check_twins("bf16, no clipping", partial(bf16, clip_grad=0.0), "Lsm", measures=False)


def check_chained():
    world, alone = dist.group.WORLD, my_group([0], [1])
    chain = partial(Run, groups=[world, world])
    check_everything_happened(check_twins("chain", chain))
    check_twins("chain, one rank patched", chain, patched=rank() == 0)
    check_twins("chain with experts", partial(Run, groups=[world, alone]))
    check_twins("chain with a stub", partial(chain, stub=True))
    check_twins("chain, no clipping", partial(chain, clip_grad=0.0))
    check_twins("chain, bf16", partial(chain, torch.bfloat16, torch.float32), "Lsm")


def check_declines(peer):
    check_declined(peer.ChainedOptimizer([]), "the chain is empty")
    chain = Run(groups=[dist.group.WORLD] * 2).opt
    first, second = chain.chained_optimizers
    with mock.patch.object(second, "prepare_grads"):
        check_declined(chain, "in member 1 of the chain, something else has replaced its prepare")
    with mock.patch.object(type(second), "prepare_grads", lambda self: self.config.optimizer):
        check_declined(second, "prepare_grads uses optimizer, which is new")
    with mock.patch.object(second.config, "use_precision_aware_optimizer_no_fp8_or_ds_fp8", True):
        check_declined(second, "use_precision_aware_optimizer")

    adam = torch.optim.AdamW([torch.ones(1, requires_grad=True)])
    chain.chained_optimizers[1] = peer.FP32Optimizer(adam, first.config, None)
    check_declined(chain, "in member 1 of the chain, the class is .*FP32Optimizer")
    assert "step" not in vars(first)

    second.float16_groups[0][0].__fsdp_param__ = True
    check_declined(second, "FSDP")
    first.optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    check_declined(first, "added after it was built")
