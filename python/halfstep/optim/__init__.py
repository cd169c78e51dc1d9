"""The parts of an optimizer."""
