"""What the scripts call. The README has a map."""

import os

VERSION = "0.2.0"

# Huge pages make large CPU tensors much cheaper. PyTorch reads this once, at its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
