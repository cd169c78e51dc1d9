"""Threads that wait in a caller's place, for calls that have no harmless timeout of their own."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

# Starting a thread for each of ZeRO's messages would cost more than sending a small one.
_MOST_IDLE = 2
_Inbox = SimpleQueue["Waiting"]
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


class Waiting:
    """Runs `call`, which must not raise, on a thread that has nothing else to do."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call: Callable[[], None] | None = call
        self._running = threading.Lock()
        self._running.acquire()
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=_serve, args=(inbox,), name="halfstep", daemon=True).start()
        inbox.put(self)

    def join(self, seconds: float = -1) -> bool:
        """Whether the call has ended, after at most `seconds`. The default is no limit."""
        if self._call is not None and self._running.acquire(timeout=seconds):
            self._running.release()
        return self._call is None


def _serve(inbox: _Inbox) -> None:
    stays = True
    while stays:
        waiting = inbox.get()
        try:
            assert waiting._call is not None
            waiting._call()
            # Before the caller hears of the end, so that its next call finds this thread idle.
            if stays := len(_idle) < _MOST_IDLE:
                _idle.append(inbox)
        finally:
            waiting._call = None
            waiting._running.release()
