"""torch still has each private part that halfstep uses, and all such uses are in `_torch/`."""

import ast
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms import Join, Joinable, JoinHook
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, _flat_param, fully_shard
from torch.nn.parallel import DistributedDataParallel

import halfstep
from halfstep._torch import autograd, dcp_calls, ddp_internals, fsdp, optimizer_internals, scalers

ROOT = Path(halfstep.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
INSIDE = {path: tree for path, tree in TREES.items() if path.parts[0] == "_torch"}
OUTSIDE = {path: tree for path, tree in TREES.items() if path not in INSIDE}

PYTHONS = {"_asdict", "_current_frames", "_field_defaults", "_getframe", "_make", "_replace"}
PYTHONS |= {"_signal"}
# The private names of DeepSpeed, Megatron, InternEvo, numpy and the trainers, by where they occur.
OTHER_LIBRARIES = {
    "checkpoint/save_load.py": "_register_atexit",
    "convert/_files.py": "_core _io _local _reconstruct",
    "convert/_internevo.py": "_growth_step _hysteresis_step _scale",
    "integrations/_accelerate.py": "_is_accelerate_prepared _optimizers _prepare_fsdp2",
    "integrations/_lightning.py": "_optimizer_to_device",
    "integrations/_stock_trainer.py": """_knows_halfstep _member_map_ _member_names_ _name_ _value_
        _value2member_map_""",
    "integrations/_timm.py": "_optim_factory",
    "integrations/_transformers.py": "_save",
    "patching/_deepspeed_fp16.py": """_get_norm_mask_idx _global_grad_norm _update_scale
        _require_avoid_recompute_norm _skip_invalid_grad_norm""",
    "patching/_deepspeed_zero.py": "_zero_padding",
    "patching/_megatron.py": """_collect_main_grad_data_for_unscaling
        _copy_model_grads_to_main_grads _unscale_main_grads_and_check_for_nan""",
}
# Parts of file names and state keys, and the adapters' module names.
NO_NAMES = {"_codes", "_scales", "_mp_rank_00_optim_states", "_parts"}
NO_NAMES |= {"_fields"}  # Of a named tuple.
NO_NAMES |= {"_accelerate", "_lightning", "_transformers"}
NO_NAMES |= {"_import_hooks", "_stock_trainer", "_timm", "_torchtitan"}
# Strings that are names of torch's elsewhere, and here name halfstep's own attributes.
OWN_STRINGS = {"distributed/names.py": "_modules"}


def is_on_self(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"


def defined_in(trees):
    """The names of the functions, classes, class attributes and instance attributes."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ClassDef):
            names.add(node.name)
            fields = (item for item in node.body if isinstance(item, ast.Assign | ast.AnnAssign))
            names |= {n.id for item in fields for n in ast.walk(item) if isinstance(n, ast.Name)}
        elif is_on_self(node) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return names


def private_names(tree):
    """Those in attributes, imports and strings, less what the file itself defines on `self`."""
    own, words = defined_in([tree]), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not (is_on_self(node) and node.attr in own):
            words.append(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.\s]+", str(node.value)):
            words.append(str(node.value))
        elif isinstance(node, ast.Import):
            words += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("halfstep"):
            words += [node.module, *(alias.name for alias in node.names)]
    names = re.findall(r"\b_[A-Za-z]\w*", " ".join(words))
    return {name for name in names if not name.startswith("_halfstep_")} - PYTHONS


def mentions(source):
    """An object that has each word in the source of a class, function or module."""
    return SimpleNamespace(**dict.fromkeys(re.findall(r"\w+", inspect.getsource(source))))


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return 0


class Member(Joinable):
    join_device = torch.device("cpu")
    join_process_group = property(lambda _: dist.group.WORLD)

    def __init__(self):
        super().__init__()

    def join_hook(self):
        return JoinHook()


def linear():
    return nn.Linear(2, 2, device="cpu")


def fsdp1():
    wrapper = FullyShardedDataParallel(
        linear(), device_id=torch.device("cpu"), use_orig_params=True
    )
    wrapper(torch.ones(2))
    return wrapper


def fsdp2():
    return fully_shard(linear(), mesh=init_device_mesh("cpu", (1,)))


def gloo():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


def saving_node():
    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            ctx.save_for_backward(tensor)
            return tensor + 1

    result = Saves.apply(torch.ones(1, requires_grad=True))
    result.grad_fn.kept = result  # In torch 2.6 the node dies with its output.
    return result.grad_fn


def ddp_that_ignores():
    module = linear()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    return module


def scheduled_and_stepped():
    optimizer = torch.optim.SGD(linear().parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    return optimizer


# Each private name, under a function that gives the object that must have it. halfstep uses
# whichever one it finds of names that "|" joins.
OWNERS = {
    lambda: torch: "_C _disable_dynamo",
    lambda: torch._C: """_DisableTorchDispatch _current_autograd_node _current_graph_task_id
        _disabled_torch_function_impl _set_throw_on_mutable_data_ptr _storage_Use_Count
        _will_engine_execute_node""",
    lambda: torch.ones(1): """_backward_hooks _base _cdata _grad _indices _is_zerotensor
        _lazy_clone _make_subclass _make_wrapper_subclass _post_accumulate_grad_hooks _values
        _use_count _version""",
    lambda: torch.ones(1).untyped_storage(): "_cdata",
    lambda: torch.ops.aten: """_amp_foreach_non_finite_check_and_unscale_ _foreach_div_
        _foreach_mul_ _foreach_norm _foreach_zero_ _to_copy""",
    lambda: torch.ops.aten.add_.Tensor: "_schema",
    lambda: torch.utils: "_foreach_utils _python_dispatch _pytree",
    lambda: torch.utils._foreach_utils: "_foreach_supported_types",
    lambda: inspect.getmodule(torch.optim.Optimizer): "_foreach_supported_types",
    lambda: torch.autograd.Variable: "_execution_engine",
    saving_node: "_input_metadata _raw_saved_tensors",
    linear: "_apply _buffers _modules _non_persistent_buffers_set _parameters",
    lambda: SimpleNamespace(**WithExtraState().state_dict()): "_extra_state",
    lambda: torch.compile(linear(), backend="eager"): "_orig_mod",
    lambda: checkpoint_wrapper(linear()): "_checkpoint_wrapped_module",
    scheduled_and_stepped: """_opt_called _optimizer_load_state_dict_post_hooks
        _optimizer_load_state_dict_pre_hooks _optimizer_state_dict_post_hooks
        _optimizer_state_dict_pre_hooks""",
    lambda: mentions(torch.optim.lr_scheduler.LRScheduler.step): "_opt_called",
    lambda: torch.amp.GradScaler("cpu"): "_per_optimizer_states _scale",
    lambda: dcp_state: "_get_optim_state_dict _init_optim_state _load_optim_state_dict",
    lambda: dcp.state_dict_saver: "_save_state_dict",
    lambda: dcp.planner_helpers: "_create_read_items",
    lambda: dist.distributed_c10d: "_get_process_group_store _world",
    lambda: dist.group.WORLD: """_device_types _get_backend _get_sequence_number_for_group
        _register_backend _set_default_backend""",
    gloo: "_Options _set_default_timeout",
    lambda: gloo().options: "_devices _timeout",
    lambda: DistributedDataParallel(linear()): """_delay_all_reduce_all_params
        _delay_all_reduce_params _get_active_ddp_module _join_config""",
    ddp_that_ignores: "_ddp_params_and_buffers_to_ignore",
    lambda: Join([Member()]): "_joinables",
    lambda: dist.fsdp: "_flat_param _runtime_utils",
    lambda: dist.fsdp._runtime_utils: "_reshard",
    fsdp1: "_flat_param _fsdp_wrapped_module _handle",
    lambda: fsdp1()._handle: "_training_state",
    lambda: fsdp1()._handle.flat_param: """_fqns _is_flat_param _params _shapes _shard_param_infos
        _sharded_size _shared_param_infos""",
    lambda: next(fsdp1().parameters()): "_fsdp_flattened",
    # One rank does not shard, and so has no gathered copy.
    lambda: mentions(_flat_param.FlatParamHandle.init_flat_param_attributes): "_full_param_padded",
    fsdp2: "_is_fsdp_managed_module _get_fsdp_state",
    lambda: fsdp2()._get_fsdp_state(): "_fsdp_param_groups|_fsdp_param_group",
    lambda: next(iter(fsdp.params_by_id([fsdp2()]).values())): "_sharded_param_data",
    lambda: fsdp2().weight: "_local_tensor _spec",
}
CHECKED = {name for names in OWNERS.values() for name in re.findall(r"\w+", names)}


@pytest.fixture(scope="module")
def world():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("owner", "names"), OWNERS.items(), ids=[n.split()[0] for n in OWNERS.values()]
)
def test_torch_still_has(world, owner, names):
    found = owner()
    choices = [name.split("|") for name in names.split()]
    assert [some for some in choices if not any(hasattr(found, name) for name in some)] == []


def test_each_private_name_in_the_folder_has_a_check():
    used = set().union(*map(private_names, INSIDE.values()))
    assert used - {optimizer_internals.PRIVATE_PREFIX} == CHECKED


def test_no_private_name_of_torch_is_used_outside_the_folder():
    # A name that halfstep defines too, such as `_parameters`, counts as torch's off `self`.
    # The exception is `_world`, a method of halfstep's optimizers.
    own = (defined_in(OUTSIDE.values()) - CHECKED) | NO_NAMES | {"_world"}
    found = {}
    for path, tree in OUTSIDE.items():
        allowed = (OTHER_LIBRARIES | OWN_STRINGS).get(path.as_posix(), "").split()
        found[path.as_posix()] = private_names(tree) - own - set(allowed)
    assert {path: names for path, names in found.items() if names} == {}


def test_the_call_stack_is_read_only_inside_the_folder():
    readers = {"currentframe", "_getframe", "_current_frames", "f_back", "f_code", "f_locals"}
    for path, tree in OUTSIDE.items():
        assert not readers & {getattr(node, "attr", None) for node in ast.walk(tree)}, path


def test_the_folder_imports_nothing_else_of_halfstep():
    for path, tree in INSIDE.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("halfstep"):
                assert node.module.startswith("halfstep._torch"), path


# What a name's presence does not show: protocols, private records' fields, and the call stack.


def test_torch_still_reads_the_protocol_attributes_of_an_optimizer(world):
    assert hasattr(mentions(torch.amp.GradScaler.step), "_step_supports_amp_scaling")
    member = Member()
    join = Join([member], throw_on_early_termination=True)
    config = ddp_internals.join_config_of(member)
    assert config.enable and config.throw_on_early_termination and config.is_first_joinable
    assert ddp_internals.is_in_join(member, join)


def test_an_optimizers_hooks_are_in_attributes_with_the_prefix():
    hooks = [name for name in vars(scheduled_and_stepped()) if name.endswith("_hooks")]
    assert hooks and all(name.startswith(optimizer_internals.PRIVATE_PREFIX) for name in hooks)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_fsdp1_still_describes_its_flat_parameters(world):
    wrapper = fsdp1()
    (handle,) = fsdp.handles_of({id(param) for param in wrapper.parameters()}, [wrapper])
    names, shape, info = next(fsdp.named_originals(handle.flat_param))
    assert (names, shape, handle._training_state.name) == (["weight"], (2, 2), "IDLE")
    assert info.in_shard and info.numel_in_shard == 4
    assert info.offset_in_shard == info.intra_param_start_idx == 0
    fields = {"module_name", "param_name", "prim_module_name", "prim_param_name"}
    assert fields <= set(_flat_param.SharedParamInfo._fields)


def test_a_compiled_graphs_backward_node_keeps_its_name():
    sources = Path(torch.__file__).parent.glob("_functorch/_aot_autograd/*.py")
    assert any("class CompiledFunction(torch.autograd.Function)" in p.read_text() for p in sources)


@pytest.mark.parametrize("by_grad", [False, True])
def test_the_losses_of_a_backward_pass_are_found_in_the_call_stack(by_grad):
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: seen.extend(autograd.losses()))
    loss = weight.sum()
    torch.autograd.grad(loss, weight) if by_grad else loss.backward()
    assert len(seen) == 1 and seen[0] is loss


def test_a_scaler_is_found_in_the_call_stack_and_follows_the_step():
    class Overflows(torch.optim.SGD):
        _step_supports_amp_scaling = True

        def step(self):
            assert scalers.calling_scaler() is scaler
            scalers.set_found_inf(scaler, self, True)

    weight = torch.ones(1, requires_grad=True)
    optimizer, scaler = Overflows([weight]), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(weight.sum()).backward()
    assert not scalers.has_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert scalers.has_unscaled(scaler, optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    assert scalers.calling_scaler() is None


def test_dcp_is_found_in_the_call_stack_when_it_makes_state():
    model, seen = linear(), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: seen.append(dcp_calls.is_priming()))
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(dcp_calls.is_calling()))
    dcp_state.get_optimizer_state_dict(model, optimizer)
    optimizer.step()
    optimizer.state_dict()
    assert seen == [True, True, False, False]


@pytest.mark.parametrize(("flattened", "broadcast"), [(False, False), (True, False), (False, True)])
def test_dcp_is_found_in_the_call_stack_when_it_sets_state(world, flattened, broadcast):
    def note(*_):
        is_flat = dcp_calls.is_setting_flattened_state()
        seen.append((dcp_calls.is_setting_state(), is_flat, dcp_calls.broadcast_sets_model()))

    model, seen = linear(), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_load_state_dict_pre_hook(note)
    options = dcp_state.StateDictOptions(
        flatten_optimizer_state_dict=flattened,
        full_state_dict=broadcast,
        broadcast_from_rank0=broadcast,
    )
    weights, state = dcp_state.get_state_dict(model, optimizer, options=options)
    dcp_state.set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )
    assert seen == [(True, flattened, True if broadcast else None)]


def test_dcp_is_found_in_the_call_stack_when_it_reads_files(world, tmp_path):
    class Stateful:
        def state_dict(self):
            seen.append(dcp_calls.is_reading_files())
            return {"value": torch.ones(1)}

        def load_state_dict(self, state):
            pass

    seen = []
    dcp.save({"state": Stateful()}, checkpoint_id=tmp_path)
    dcp.load({"state": Stateful()}, checkpoint_id=tmp_path)
    assert seen == [False, True]
