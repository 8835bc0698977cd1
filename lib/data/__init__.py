# ruff: noqa: F401
"""From files to batches of token sequences.

files.py reads rows. formats.py reduces each to a chat, with fields.py and messages.py. template.py
runs the chat template, loss_mask.py marks what is trained, and tokens.py tokenises. chats.py,
ftpo.py and corpus.py make each objective's examples, and dataset.py splits and batches them.
"""

from .chats import Prompts, load_prompts, read_chats, read_pairs, read_prompts
from .corpus import documents, read_corpus
from .dataset import Data
from .fields import is_true
from .files import open_text, records
from .ftpo import read_ftpo_rows
from .loss_mask import ChatFormat
from .tokens import ChosenTokens, Encoder, Example, Prompt, Tokens, continued, count_scored
