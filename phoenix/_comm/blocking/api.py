"""What the blocking driver needs to know about the API above it, which it may not import."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ApiBinding:
    """Lets the driver raise the API's own errors, and name the API's calls in a report."""

    folder: str  # holds the API's source files
    # Makes an error from its code and its text.
    make_error: Callable[[int, str], Exception]
    # Gives back the code and the text of such an error, or None for any other exception.
    split_error: Callable[[BaseException], tuple[int, str] | None]
    mismatch_code: int  # for ranks that disagree on a collective
    other_code: int  # for every other error
