"""Find what FTPO should unlearn in a model's samples, and make rows of it."""

from . import hits, mining

__all__ = ["hits", "mining"]
