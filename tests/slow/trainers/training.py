"""One small run, and the hand-written loop that every trainer must equal."""

import contextlib
import gc
import json
import math
import os
import tempfile
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

import halfstep
from ranks import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"
STEPS, MICRO_BATCHES, ROWS, TOKENS = 6, 2, 2, 9
BAD_STEP, SAVED_STEP = 1, 3
LR, LIMIT = 0.01, 0.25
POISON = 31  # The token whose embedding is NaN.


@dataclass(frozen=True)
class Case:
    dtype: str = "bfloat16"
    rule: str = "AdamW"
    zero: int = 0
    sums: bool = False
    scaler: bool = False
    """The trainer has a GradScaler."""
    own_scale: bool = False
    """The optimizer has a scale although the weights are not float16."""
    offload: bool = False

    def __str__(self):
        flags = [name for name in ("sums", "scaler", "own_scale", "offload") if getattr(self, name)]
        return "-".join([self.dtype, self.rule, f"zero{self.zero}", *flags])

    def keywords(self):
        zero = halfstep.Zero(2, overlap_gather=True) if self.zero == 2 else self.zero
        keywords = {"zero": zero, "accumulate_in_fp32": self.sums}
        if self.dtype == "float16" or self.own_scale:
            # It falls and grows within the run, so a resume has to bring it along.
            keywords["loss_scale"] = halfstep.DynamicLossScale(init_scale=1024, growth_interval=2)
        if self.offload:
            keywords["offload"] = halfstep.Offload(True, True, tempfile.gettempdir())
        return keywords

    def plain_optimizer(self, model):
        return torch.optim.RMSprop(model.parameters(), lr=LR, momentum=0.5)

    def optimizer(self, model, **more):
        keywords = self.keywords() | more
        if self.sums and world() > 1 and not self.zero:
            keywords["parallel"] = halfstep.Parallel(data=dist.group.WORLD)
        if self.rule == "wrap":
            return halfstep.wrap(self.plain_optimizer(model), model=model, **keywords)
        return getattr(halfstep, self.rule)(model, lr=LR, weight_decay=0.0, **keywords)


ALONE = [
    Case("bfloat16"),
    Case("float16"),
    Case("float16", "SGD", sums=True),
    Case("float16", sums=True, offload=True),
    Case("bfloat16", "wrap"),
    Case("float16", "wrap"),
    Case("float32", scaler=True),
    Case("float32", scaler=True, own_scale=True),
]
TOGETHER = [
    Case("float16"),
    Case("bfloat16", "wrap"),
    Case("bfloat16", "SGD", sums=True),
    Case("bfloat16", zero=1),
    Case("bfloat16", zero=2, offload=True),
    Case("float16", zero=2),
    Case("float16", "wrap", zero=1),
    Case("float32", zero=1, scaler=True),
    Case("float32", zero=2, scaler=True, own_scale=True),
]
WIDE = 256  # A model whose state is most of the memory.
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
alone = pytest.mark.parametrize("case", ALONE, ids=str)
together = pytest.mark.parametrize("case", TOGETHER, ids=str)


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def local_world():
    """Ranks that share a card pose as several nodes."""
    return min(world(), torch.cuda.device_count()) if HAS_GPU else world()


def pose_as_torchrun():
    """The ranks are connected already, so the address is never used."""
    torch.set_default_device(None)  # The trainers move the model.
    os.environ.update(
        RANK=str(rank()),
        LOCAL_RANK=str(rank() % local_world()),
        NODE_RANK=str(rank() // local_world()),
        WORLD_SIZE=str(world()),
        LOCAL_WORLD_SIZE=str(local_world()),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
    )


def make_model(dtype="bfloat16", seed=0, width=48):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "n_positions": TOKENS, "n_embd": width, "n_layer": 1, "n_head": 2}
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(
        **sizes,
        **dropout,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
        tie_word_embeddings=False,
    )
    model = GPT2LMHeadModel(config).to(getattr(torch, dtype))
    model.transformer.wte.register_forward_hook(
        lambda _, inputs, output: output * math.nan if (inputs[0] == POISON).any() else output
    )
    return model


def make_scaler():
    return torch.amp.GradScaler(DEVICE, init_scale=1024, growth_interval=2)


def make_scheduler(opt, calls_a_step=1):
    """Trainer's default schedule."""
    return torch.optim.lr_scheduler.LambdaLR(opt, lambda n: (STEPS - n // calls_a_step) / STEPS)


def tokens():
    """By step, micro-batch, rank, row and position. One rank's micro-batch is poisoned."""
    shape = (STEPS, MICRO_BATCHES, world(), ROWS, TOKENS)
    drawn = torch.randint(POISON, shape, generator=torch.Generator().manual_seed(1), device="cpu")
    drawn[BAD_STEP, 0, -1, 0, 0] = POISON
    return drawn


def my_batches():
    return tokens()[:, :, rank()].flatten(0, 1)


def loss_of(model, batch):
    batch = batch.to(DEVICE)
    return model(input_ids=batch, labels=batch).loss


@dataclass
class Outcome:
    norms: list
    scheduled: int
    scale: float
    weights: list = field(repr=False)
    states: list = field(repr=False)


def outcome(model, opt, norms, scheduled, scaler=None):
    state = opt.consolidated_state_dict()["state"]
    listed = [id(param) for group in opt.param_groups for param in group["params"]]
    params = list(model.parameters())
    return Outcome(
        norms,
        scheduled,
        opt.loss_scale * (scaler.get_scale() if scaler else 1),
        [param.detach().clone() for param in params],
        [state[listed.index(id(param))] for param in params],
    )


def by_hand(case, autocast=False):
    model = make_model(case.dtype).to(DEVICE)
    ddp = DistributedDataParallel(model) if world() > 1 and not case.zero else None
    scale = Case(own_scale=True).keywords()["loss_scale"]
    opt = case.optimizer(
        ddp or model, max_grad_norm=LIMIT, **({"loss_scale": scale} if case.scaler else {})
    )
    scheduler, norms = make_scheduler(opt), []
    for batches in tokens()[:, :, rank()]:
        for index, batch in enumerate(batches):
            syncs = index == MICRO_BATCHES - 1 or case.zero == 2
            with contextlib.nullcontext() if syncs else (ddp or opt).no_sync():
                with torch.autocast(DEVICE, torch.float16, enabled=autocast):
                    loss = loss_of(ddp or model, batch)
                opt.backward(loss / MICRO_BATCHES)
        opt.step()
        opt.zero_grad()
        norms.append(opt.report.grad_norm)
        if not opt.report.skipped:
            scheduler.step()
    # The loop is itself held to plain PyTorch in float64, on all ranks' rows.
    exact = make_model(case.dtype).to(DEVICE, torch.float64)
    loss_of(exact, tokens()[0].flatten(0, 2)).backward()
    norm = torch.cat([param.grad.flatten() for param in exact.parameters()]).norm().item()
    assert norms[0] == pytest.approx(norm, rel=0.01)
    assert [step for step, norm in enumerate(norms) if not math.isfinite(norm)] == [BAD_STEP]
    assert all(norm > LIMIT for norm in norms if math.isfinite(norm))
    assert scheduler.last_epoch == STEPS - 1
    return outcome(model, opt, norms, scheduler.last_epoch)


def assert_same(got, expected, since=0):
    """Bit for bit, but for the norms, which some logs round to float32."""
    assert got.norms == pytest.approx(expected.norms[since:], rel=1e-7, nan_ok=True)
    assert (got.scheduled, got.scale) == (expected.scheduled, expected.scale)
    assert_equal(got.weights, expected.weights)
    assert_equal(got.states, expected.states)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


def flat(tensors):
    whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
    return torch.cat([tensor.detach().double().flatten().cpu() for tensor in whole])


def logged_losses(path):
    lines = map(json.loads, path.read_text().splitlines())
    return {line["step"]: float(line["loss"]) for line in lines if "loss" in line}


def first_loss(dtype):
    """This rank's mean loss in the first step, by plain PyTorch in float64."""
    exact = make_model(dtype).to(DEVICE, torch.float64)
    return loss_of(exact, tokens()[0, :, rank()].flatten(0, 1)).item()


def gpu_peak_of(run):
    """The most that `run` adds to the GPU's memory, by torch's counter."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before
