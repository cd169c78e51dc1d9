"""The driver of `make gpu-check`. It imports no torch, so no CUDA error can reach it."""
