"""The optimizer's communication with other ranks."""
