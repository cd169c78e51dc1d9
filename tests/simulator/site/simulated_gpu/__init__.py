"""The Python half of the simulated GPU."""

import ctypes

library = ctypes.CDLL("libcuda.so.1")
