"""Timings of the optimizer step. Run `python -m benchmarks` in the repository's root."""
