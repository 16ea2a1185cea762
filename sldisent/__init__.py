"""Isolated sign language recognition that works on signers it has never seen."""

import lazy_loader

__version__ = "0.7.0"

# The names in __init__.pyi are imported on first use, so `sldisent --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
