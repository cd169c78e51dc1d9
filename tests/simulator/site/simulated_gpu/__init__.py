"""The Python half of the simulated GPU, and what tests can ask of it."""

import ctypes

library = ctypes.CDLL("libcuda.so.1")
library.simulator_host_waits.restype = ctypes.c_int64
ORDERS = ("late", "reversed", "eager")


def set_order(order):
    """When queued work runs. emulator/control.h describes the orders."""
    library.simulator_set_order(ORDERS.index(order))


def host_waits():
    """How often the program has waited for the device."""
    return library.simulator_host_waits()
