"""The steps that the scripts call. The README has a map, in the order that data flows."""

import os

# Huge pages make large CPU tensors much cheaper. PyTorch reads this once, at its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
