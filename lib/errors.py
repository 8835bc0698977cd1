"""Errors that the user can fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The script ends with this one line, and no traceback."""


@contextmanager
def error_context(where: str, *kinds: type[Exception]) -> Iterator[None]:
    """Say where a UserError happened, and treat errors of these other kinds as one too."""
    caught: tuple[type[Exception], ...] = (UserError, *kinds)
    try:
        yield
    except caught as error:
        raise UserError(f"{where}: {error}") from error
