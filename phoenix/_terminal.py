"""Escapes control characters, so that a program's text cannot send commands to a terminal."""


def plain(text: object, *, lines: bool = False) -> str:
    """Return `text` with control characters escaped. With `lines`, keep newlines and tabs."""
    words = str(text)
    if words.isprintable():
        return words
    kept = "\n\t" if lines else ""
    return "".join(
        letter if letter in kept or not _is_control(letter) else ascii(letter)[1:-1]
        for letter in words
    )


def _is_control(letter: str) -> bool:
    # The spans are the C0 and C1 control codes, Unicode's line separators and bidirectional
    # controls, and the lone surrogates that stand for undecodable bytes in file names.
    spans = ("\0\x1f", "\x7f\x9f", "\u2028\u202e", "\u2066\u2069", "\ud800\udfff")
    return any(span[0] <= letter <= span[1] for span in spans)
