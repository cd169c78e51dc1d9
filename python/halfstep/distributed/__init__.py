"""What an optimizer does with other ranks."""
