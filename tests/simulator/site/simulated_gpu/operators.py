"""Replaces the CUDA kernels of torch's operators by their CPU kernels, in their streams' order."""

import ctypes
import functools
import warnings
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import library
from .memory import Place, current_stream

# These launch no kernel, so torch's own code for CUDA works.
NATIVE = {
    "_local_scalar_dense",
    "_reshape_alias",
    "_efficientzerotensor",
    "as_strided",
    "empty",
    "empty_strided",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
    "_fused_sdp_choice",
}
# These accept tensors with elements on two devices, as on a card.
TAKE_HOST_TENSORS = ("index.", "_index_put_impl_", "_foreach_", "copy_")
CPU = torch.device("cpu")
Replay = ctypes.CFUNCTYPE(None)
_replays = []  # A graph's nodes point to these.
_registered = torch.library.Library("aten", "IMPL")


@contextmanager
def _random_stream(generator):
    """The CPU's default generator stands for the device's, whose offset moves on."""
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    saved, offset = torch.get_rng_state(), generator.get_offset()
    generator.set_offset(offset + 4)
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
    try:
        yield
    finally:
        torch.set_rng_state(saved)


def _written(operator, args, kwargs):
    """The tensors that the operator changes."""
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    names = [a.name for a in schema if a.alias_info is not None and a.alias_info.is_write]
    if "batch_norm" in operator.__name__:  # Its schema does not own up to these.
        names += ["running_mean", "running_var"]
    return [
        t for t in tree_leaves([given.get(name) for name in names]) if t is not None and t.is_cuda
    ]


class _Call:
    """An operator with its arguments, whose tensors on the device are only Places."""

    def __init__(self, operator, args, kwargs):
        self.operator = operator
        self.places = {}
        self.args, self.kwargs = tree_map_only(torch.Tensor, self._place, (args, kwargs))
        # These overloads get a number for a tensor, and do not take one from Python.
        self._run = operator.overloadpacket if "bitwise" in operator.__name__ else operator
        self.generator = self.kwargs.pop("generator", None)
        if "generator" in kwargs:
            self.kwargs["generator"] = None
        if self.kwargs.get("device") is not None:
            self.kwargs["device"] = CPU

    def _place(self, tensor):
        if not tensor.is_cuda:
            return tensor
        self.places[id(tensor)] = Place.of(tensor)
        return _Key(id(tensor))

    def compute(self):
        """Returns the result, and the host's copy of each argument by its id."""
        copies = {key: place.read() for key, place in self.places.items()}
        args, kwargs = tree_map_only(_Key, lambda key: copies[key.id], (self.args, self.kwargs))
        with torch.autocast("cpu", enabled=False):
            if torch.Tag.nondeterministic_seeded not in self.operator.tags:
                return self._run(*args, **kwargs), copies
            with _random_stream(self.generator):
                return self._run(*args, **kwargs), copies


class _Key:
    def __init__(self, id):
        self.id = id


@torch._disable_dynamo
def _run_on_host(operator, *args, **kwargs):
    leaves = tree_leaves((args, kwargs))
    devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim()}
    if len(devices) > 1 and not operator.__name__.startswith(TAKE_HOST_TENSORS):
        raise RuntimeError(f"Expected all tensors to be on the same device: {operator}, {devices}")
    on_gpu = (leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda)
    with torch.cuda.device(next(on_gpu, kwargs.get("device"))):
        return _run_on_current_device(operator, args, kwargs)


def _run_on_current_device(operator, args, kwargs):
    call, written = _Call(operator, args, kwargs), _written(operator, args, kwargs)
    result, copies = call.compute()
    for tensor in written:
        if tensor.shape != copies[id(tensor)].shape:
            tensor.resize_(copies[id(tensor)].shape)
    originals = {id(copies[id(tensor)]): tensor for tensor in written}
    made = []

    def on_device(value):
        if id(value) not in originals:
            made.append(torch.empty_like(value, device="cuda"))
            return made[-1]
        made.append(None)
        return originals[id(value)]

    returned = tree_map_only(torch.Tensor, on_device, result)
    changed = {id(tensor): Place.of(tensor) for tensor in written}
    fresh = [None if tensor is None else Place.of(tensor) for tensor in made]

    def store(result, copies):
        for key, place in changed.items():
            place.write(copies[key])
        values = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        for place, value in zip(fresh, values, strict=True):
            if place is not None:
                place.write(value)

    if torch.cuda.is_current_stream_capturing():  # What was computed gave only the shapes.
        _replays.append(Replay(lambda: store(*call.compute())))
        library.simulator_capture(ctypes.c_void_p(current_stream()), _replays[-1])
    else:
        store(result, copies)
    return returned


def _is_dense(tensor):
    return torch.ops.aten.is_non_overlapping_and_dense.default(tensor)


@torch._disable_dynamo
def _copy(to, source, non_blocking=False):
    """torch copies by cudaMemcpyAsync where both sides are laid out alike, and else by a kernel."""
    native = functools.partial(
        torch.ops.aten.copy_.default.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    )
    if not isinstance(source, torch.Tensor):
        return to.fill_(source)
    if source.is_meta or to.is_meta or to.numel() == 0:
        return native(to, source, non_blocking)
    if source.is_cuda and to.is_cuda and source.device != to.device:
        source = source.cpu()
    source = source.expand_as(to)
    plain = not (source.is_conj() or source.is_neg())
    if plain and (to.dtype, to.stride()) == (source.dtype, source.stride()) and _is_dense(to):
        return native(to, source, non_blocking)
    if to.device == source.device:
        flipped = [
            flip
            for flip, on in ((torch.conj, source.is_conj()), (torch.neg, source.is_neg()))
            if on
        ]
        _run_on_host(torch.ops.aten.copy_.default, to, source)
        for flip in flipped:
            Place.of(to).write(flip(Place.of(to).read()))
        return to
    if _is_dense(to):
        return native(to, torch.empty_like(to, device=source.device).copy_(source), non_blocking)
    return to.copy_(torch.empty_like(to).copy_(source))


def _product(operator, *args, **kwargs):
    """A matrix product with an `out_dtype`, which the CPU lacks."""
    *operands, dtype = args
    return operator(*(operand.to(dtype) for operand in operands), **kwargs)


def _to_sparse(dense, **_):
    found = dense.cpu().to_sparse()
    parts = (part.to(dense.device) for part in (found.indices(), found.values()))
    return torch.sparse_coo_tensor(*parts, dense.shape, check_invariants=False)


def _refuse(operator, *_, **__):
    raise NotImplementedError(f"The simulated GPU cannot run {operator}, which has no CPU kernel.")


def move_to_host():
    kernels = {"copy_": _copy}
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace != "aten" or packet in NATIVE:
            continue
        on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(full_name, "CPU")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        kernels[name] = functools.partial(_run_on_host if on_cpu else _refuse, operator)
    kernels["_to_sparse"] = _to_sparse
    for name in ("mm", "bmm", "addmm"):
        kernels[f"{name}.dtype"] = functools.partial(_product, getattr(torch, name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden.
        for name, kernel in kernels.items():
            _registered.impl(name, kernel, "CUDA")
    torch.cuda._sleep = lambda _: library.simulator_sleep(ctypes.c_void_p(current_stream()))
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
