# ruff: noqa: F401
"""Find what a model overuses, and make FTPO's rows of it (Antislop, arXiv 2510.15061)."""

from . import measure
from .bans import Ban, read_ban_list
from .measure import Sample
from .mining import Backtracker
from .training import train_banned_rows_, with_usual_adapter
