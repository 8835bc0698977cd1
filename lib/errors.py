"""The two ways in which input can be wrong."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something that the user must fix. The run ends with this one line and no traceback."""


class Dropped(Exception):
    """A well-formed row with nothing to learn from. It is counted under this reason."""


@contextmanager
def blame(where: str, *kinds: type[Exception]) -> Iterator[None]:
    """Say where a UserError happened, and treat errors of these other kinds as one too."""
    caught: tuple[type[Exception], ...] = (UserError, *kinds)
    try:
        yield
    except caught as error:
        raise UserError(f"{where}: {error}") from error
