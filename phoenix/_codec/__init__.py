"""Values to and from a msgpack body, with large blocks of bytes carried beside it.

In the body an array is a tuple, and a map of one entry, `{tag: parts}`, is any other value that
msgpack lacks. `writer` makes such trees and `reader` rebuilds values from them.
"""

from phoenix._codec.classes import allow_pickle
from phoenix._codec.copier import copy
from phoenix._codec.reader import decode
from phoenix._codec.writer import encode, register_type

__all__ = ["allow_pickle", "copy", "decode", "encode", "register_type"]
