"""Finds the missing links in a knowledge graph, and the concepts that explain it.

`__init__.pyi` lists the public names. Each is imported on first use, so that the command starts
before JAX has loaded.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
