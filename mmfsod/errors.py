"""The exception for errors that the user can fix."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """An error whose message names the file, the cause and the fix. The CLI prints it without a traceback."""


def describe_exception(error: Exception) -> str:
    """Return the type and message of `error`. For a bare `assert`, the message is its source line."""
    frames = traceback.extract_tb(error.__traceback__)
    return f"{type(error).__name__}: {str(error) or (frames[-1].line if frames else '')}"


@contextmanager
def wrap_build_errors(key: str) -> Iterator[None]:
    """Convert any exception raised while building objects from the config's `key` to a `UserError`."""
    try:
        yield
    except Exception as error:
        raise UserError(
            f"The config's {key} cannot be built: {str(error) or describe_exception(error)}"
        ) from error
