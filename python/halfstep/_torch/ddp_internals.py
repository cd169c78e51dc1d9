"""The private state of DistributedDataParallel and Join."""

from operator import attrgetter

from torch.nn.parallel import DistributedDataParallel

join_config_of = attrgetter("_join_config")


def is_in_join(member: object, join: object) -> bool:
    return any(other is member for other in vars(join).get("_joinables", ()))


def ignored_names(module: object) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def is_in_forward() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None
