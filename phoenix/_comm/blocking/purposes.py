"""The purposes of `DirectFrame`s between MPI ranks. _native/fast_path.h has two of them too."""

from typing import Final

EAGER: Final = 0  # A whole message, which is the body or else the one buffer.
PARTS: Final = 1  # A whole message in several buffers, such as a pickle and its large arrays.
OFFER: Final = 2  # A rendezvous offer. transfers.py has the bodies of a rendezvous's frames.
ANSWER: Final = 3  # The answer to an offer.
WRITE: Final = 4  # Fills the memory that was posted under the frame's key.
COLLECTIVE: Final = 5  # An encoded `Envelope` of a collective.
NOTICE: Final = 6  # An encoded `FailureNotice` about a collective that has gone wrong.
ACTIVE: Final = 7  # An encoded value for the context's handler of active messages.
KEY: Final = 8  # The key of the memory for a collective's large array. The body is `KEY_BODY`.
COPY_REQUEST: Final = 9  # Asks the receiver of an offer to copy its half of the bytes.
COPY_REPLY: Final = 10  # Says whether the receiver has done so.
