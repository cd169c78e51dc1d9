"""Process groups that carry one optimizer's gradients, and never the user's collectives."""

import secrets
import weakref
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from halfstep import _native
from halfstep._torch import process_groups


@dataclass
class Channel:
    name: str
    group: "dist.ProcessGroup"
    timeout: timedelta
    user: "weakref.ref[object] | None" = None
    broken: bool = False
    """Whether a call was interrupted, so that the ranks' next messages may not pair up."""

    def is_free(self) -> bool:
        return not self.broken and (self.user is None or self.user() is None)

    def follow_timeout(self, parent: "dist.ProcessGroup") -> None:
        if (timeout := process_groups.timeout_of(parent)) != self.timeout:
            process_groups.set_timeout(self.group, timeout)
            self.timeout = timeout


# Channels last as long as their parent: closing one could cut off a slower rank's message.
_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[Channel]]" = (
    weakref.WeakKeyDictionary()
)


def take(parent: "dist.ProcessGroup", ranks: _native.Communicator) -> Channel:
    """Collective over `parent`, which `ranks` connects. Returns an unused or a new channel."""
    known = _channels.setdefault(parent, [])
    told = _native.gather(ranks, bytes(channel.is_free() for channel in known))
    for place, channel in enumerate(known):
        if all(free[place] for free in told):
            return channel
    name = _native.gather(ranks, secrets.token_hex(8).encode())[0].decode()
    group = process_groups.duplicate(parent, f"halfstep/{name}")
    known.append(Channel(name, group, process_groups.timeout_of(parent)))
    return known[-1]
