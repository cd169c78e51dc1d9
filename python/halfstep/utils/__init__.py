"""Small tools for memory, wrapped models, DTensors, logging on one rank, and versions.

They need no optimizer, and keep no global parallel state: you pass in the process groups.
"""

from halfstep._values import divide
from halfstep.ops.scratch import ScratchPool
from halfstep.utils._dtensors import data_group, full, local
from halfstep.utils._lifecycle import enable_experimental, experimental, renamed
from halfstep.utils._logging import log_on_rank, log_per_stage
from halfstep.utils._modules import find_attribute, unwrap
from halfstep.utils._versions import has_version, require_version
from halfstep.utils._views import Handoff, assert_viewless, make_viewless, replace_data

__all__ = [
    "Handoff",
    "ScratchPool",
    "assert_viewless",
    "data_group",
    "divide",
    "enable_experimental",
    "experimental",
    "find_attribute",
    "full",
    "has_version",
    "local",
    "log_on_rank",
    "log_per_stage",
    "make_viewless",
    "renamed",
    "replace_data",
    "require_version",
    "unwrap",
]
