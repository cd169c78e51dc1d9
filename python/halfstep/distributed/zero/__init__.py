"""What ZeRO needs of PyTorch: its settings, hooks on the model, and ties."""
