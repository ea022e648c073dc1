"""What a user should know although nothing is wrong."""

import sys

from glasstile.diagnostics import CompileError

_LOGGER = "glasstile"


def set_log_level(level: int | str) -> None:
    """Takes a level of `logging`, or its name. Notices count as warnings, so `"ERROR"` silences them."""
    import logging

    try:
        logging.getLogger(_LOGGER).setLevel(level.upper() if isinstance(level, str) else level)
    except (TypeError, ValueError):
        raise CompileError("option", f"{level!r} is not a log level", fix='use "INFO", "WARNING" or "ERROR"') from None


def notice(message: str) -> None:
    import logging  # only now, since a cache hit would wait for it

    if logging.getLogger(_LOGGER).level <= logging.WARNING:
        print(f"glasstile: {message}", file=sys.stderr)
