"""Holds back Python's signal handlers, so that Ctrl-C cannot land between two messages."""

import importlib
import signal
import threading
from typing import Any

# The public functions turn each handler into an enum, which takes longer than a gradient's hook.
_signals = importlib.import_module("_signal")
_HELD = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Uninterrupted:
    """A context that defers signal handlers until it exits."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._heard: dict[int, Any] | None = {}

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in _HELD:
                if callable(handler := _signals.getsignal(number)):
                    self._handlers[number] = handler
                    _signals.signal(number, self._hear)
        except BaseException:
            self.__exit__()
            raise

    def _hear(self, number: int, frame: object) -> None:
        if self._heard is None:
            self._handlers[number](number, frame)
        else:
            self._heard[number] = frame

    def __exit__(self, *_: object) -> None:
        heard, self._heard = self._heard or {}, None
        for number, handler in self._handlers.items():
            _signals.signal(number, handler)
        for number, frame in heard.items():
            self._handlers[number](number, frame)
