"""The header of a DIRECT frame.

`dest` is the number of a context. `phase` holds the frame's purpose, and above it a detail.
"""

import struct
from typing import Final

PURPOSE_BITS: Final = 8
PURPOSE_MASK: Final = (1 << PURPOSE_BITS) - 1

EAGER: Final = 0  # detail: the tag. The message is the body, or else the one buffer.
OBJECT: Final = 1  # detail: the tag. The buffers are a pickle and its out-of-band arrays.
OFFER: Final = 2  # detail: the tag. The body is OFFER_BODY.
ANSWER: Final = 3  # to an offer. The body is ANSWER_BODY.
LANDED: Final = 4  # detail: the key of exposed memory. The one buffer belongs there.
COLLECTIVE: Final = 5  # the rest are encoded values: an envelope,
NOTICE: Final = 6  # news of a collective that has gone wrong,
ACTIVE: Final = 7  # or a message for the context's listener.

OFFER_BODY: Final = struct.Struct("<QQ?")  # the offer's number, its bytes, whether synchronous
ANSWER_BODY: Final = struct.Struct("<QQQ")  # the offer's number, the key, the bytes wanted
