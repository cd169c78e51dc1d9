"""The parts of `wrap` that look into the wrapped optimizer."""
