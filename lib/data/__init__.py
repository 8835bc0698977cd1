"""From files to batches of token sequences.

files.py reads rows. formats.py and messages.py reduce each row to a chat. template.py runs the
model's chat template, and loss_mask.py marks what is trained. tokens.py tokenises. chats.py,
ftpo.py and corpus.py make each objective's examples, and dataset.py splits and batches them.
"""

from .chats import load_prompts, read_chats, read_pairs, read_prompts
from .corpus import read_corpus
from .dataset import Data
from .files import open_text, records
from .ftpo import read_ftpo_rows
from .loss_mask import ChatFormat
from .messages import is_true
from .token_cache import documents
from .tokens import ChosenTokens, Encoder, Example, Prompt, Tokens, continued, count_scored

__all__ = [
    "ChatFormat", "ChosenTokens", "Data", "Encoder", "Example", "Prompt", "Tokens", "continued",
    "count_scored", "documents", "is_true", "load_prompts", "open_text", "read_chats",
    "read_corpus", "read_ftpo_rows", "read_pairs", "read_prompts", "records",
]  # fmt: skip
