"""Conversion of the PyTorch checkpoints of VKNet to runs."""
