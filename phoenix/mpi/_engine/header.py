"""The purposes of a `DirectFrame`, and the bodies of those that have a fixed layout."""

import struct
from typing import Final

EAGER: Final = 0  # The message is the body, or else the one buffer.
OBJECT: Final = 1  # The buffers are a pickle and its out-of-band arrays.
OFFER: Final = 2  # The body is OFFER_BODY.
ANSWER: Final = 3  # to an offer. The body is ANSWER_BODY.
LANDED: Final = 4  # The one buffer belongs in the memory that was exposed under the frame's key.
COLLECTIVE: Final = 5  # the rest are encoded values: an envelope,
NOTICE: Final = 6  # news of a collective that has gone wrong,
ACTIVE: Final = 7  # or a message for the context's listener.

OFFER_BODY: Final = struct.Struct("<QQ?")  # the offer's number, its bytes, whether synchronous
ANSWER_BODY: Final = struct.Struct("<QQQ")  # the offer's number, the key, the bytes wanted
