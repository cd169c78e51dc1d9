"""A small model, and its training in one process by PyTorch alone, in float64."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

import halfstep
from helpers import exact_norm, wide

VOCABULARY, WIDTH = 12, 8
# With a tiny eps, Adam turns the rounding of a gradient near zero into a whole step.
ADAMW = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
MAX_NORM = 0.05
# The split models run forward and backward in float32, whose unit is 6e-8.
ROUNDING = 1e-5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(1))  # Too small for every rank to get a shard.
        self.out = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.experts = nn.ModuleList(nn.Linear(VOCABULARY, VOCABULARY) for _ in range(2))

    def forward(self, x):
        x = self.out(x) * (1 + self.gain)
        return x + self.experts[0](x.tanh()) + self.experts[1](x.sin())


class Net(nn.ModuleDict):
    """No two elements start equal, so a value tells where in the model an element belongs."""

    def __init__(self, tied=False):
        embed = nn.Embedding(VOCABULARY, WIDTH)
        super().__init__({"embed": embed, "first": Block(), "second": Block(), "head": Head()})
        count = sum(p.numel() for p in self.parameters())
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        values = ((order + 0.25) / count - 0.5).split([p.numel() for p in self.parameters()])
        for p, value in zip(self.parameters(), values, strict=True):
            p.data.copy_(value.view_as(p))
        if tied:
            self.head.out.weight = embed.weight

    def keep(self, *names):
        """Makes this a pipeline stage."""
        for name in self.keys() - set(names):
            del self[name]
        return self

    def forward(self, x):
        for module in self.values():
            x = module(x)
        return x


def batch(step, part=0, parts=1):
    """Inputs and targets."""
    tokens = torch.randint(VOCABULARY, (2, 12, 4), generator=torch.Generator().manual_seed(step))
    return tokens.chunk(parts, dim=1)[part].contiguous().unbind()


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def loss_of(model, step, part=0, parts=1):
    inputs, targets = batch(step, part, parts)
    return cross_entropy(model(inputs), targets)


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def clipping_adamw(params, **options):
    return halfstep.AdamW(params, **{**ADAMW, "max_grad_norm": MAX_NORM, **options})


class Unsplit:
    """Knows nothing of placements. It finds a rank's elements by their initial values."""

    def __init__(self, held, tied=False, frozen=(), norm_type=2.0):
        self.model = Net(tied).double()
        for name in frozen:
            self.model[name].requires_grad_(False)
        self.norm_type = norm_type
        self.opt = torch.optim.AdamW(self.model.parameters(), **ADAMW, foreach=False)
        initial = self._flat(lambda p: p).tolist()
        position = {value: index for index, value in enumerate(initial)}
        self._indices = {
            p: torch.tensor([position[x] for x in local(p).flatten().tolist()], dtype=torch.long)
            for p in held
        }

    def _flat(self, get):
        """All of the model's values, and then the zero that FSDP pads with."""
        tensors = [(p, get(p)) for p in self.model.parameters()]
        pieces = [torch.zeros(p.numel()) if t is None else t.detach().flatten() for p, t in tensors]
        return torch.cat([*pieces, torch.zeros(1)])

    def backward(self, step):
        """Returns the norm."""
        self.opt.zero_grad()
        loss_of(self.model, step).backward()
        return self.norm_of(dict(self.model.named_parameters()))

    def norm_of(self, names):
        grads = [self.model.get_parameter(name).grad for name in names]
        return exact_norm([grad for grad in grads if grad is not None], self.norm_type)

    def clip(self):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM, self.norm_type)
        assert norm > MAX_NORM

    def step(self):
        self.clip()
        self.opt.step()

    def gradient(self, p):
        return self._flat(lambda q: q.grad)[self._indices[p]].view(local(p).shape).to(p.dtype)

    def positions(self, p):
        """Of `p`'s elements among all of the model's. FSDP's padding is one past the last."""
        return self._indices[p]

    def _assert_part(self, what, actual, p, get):
        whole = self._flat(get)
        assert actual.shape == local(p).shape
        error = exact_norm([wide(actual).flatten() - wide(whole[self._indices[p]])], torch.inf)
        bound = ROUNDING * whole.abs().max().item()
        assert error <= bound, what

    def assert_gradients(self, gradient_of):
        for p in self._indices:
            if (grad := gradient_of(p)) is not None:
                self._assert_part("gradient", local(grad), p, lambda q: q.grad)

    def assert_weights_and_moments(self, opt):
        # The state of a local shard with parameter attributes is kept under its parameter.
        states = {getattr(p, "fully_shard_param_local_shard", p): s for p, s in opt.state.items()}
        for p, indices in self._indices.items():
            self._assert_part("weight", local(p), p, lambda q: q)
            for key in ("exp_avg", "exp_avg_sq") if len(indices) else ():
                moment = states.get(p, {}).get(key, torch.zeros_like(local(p)))
                assert type(moment) is torch.Tensor
                self._assert_part(key, moment, p, lambda q, key=key: self.opt.state[q].get(key))
