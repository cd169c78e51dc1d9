"""The PyTorch side of ZeRO: its settings, hooks on the model, and tied weights."""
