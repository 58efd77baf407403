"""Rejects weak job tokens.

Someone who overhears a handshake can test guesses of the token offline, so it must be hard to
guess.
"""

from typing import Final

from phoenix.errors import UsageError

_LEAST_CHARACTERS: Final = 16
_LEAST_VARIETY: Final = 5
_LONGEST_WEAK_PERIOD: Final = 8


def check_token(token: str, origin: str = "PHOENIX_TOKEN") -> None:
    """Raise UsageError if the token is plainly weak. The message does not show the token."""
    if len(token) < _LEAST_CHARACTERS:
        fault = f"has fewer than {_LEAST_CHARACTERS} characters"
    elif len(set(token)) < _LEAST_VARIETY:
        fault = f"has fewer than {_LEAST_VARIETY} different characters"
    elif any(token[period:] == token[:-period] for period in range(1, _LONGEST_WEAK_PERIOD + 1)):
        fault = "repeats a short pattern"
    else:
        return
    raise UsageError(
        f"the token in {origin} is too weak: it {fault}; make one with `openssl rand -hex 32`"
    )
