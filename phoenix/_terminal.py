"""What comes from a program must not drive a terminal."""


def plain(text: object, *, lines: bool = False) -> str:
    """`text` with control characters spelt out. With `lines`, newlines and tabs stay."""
    words = str(text)
    if words.isprintable():
        return words
    kept = "\n\t" if lines else ""
    return "".join(
        letter if letter in kept or not _is_control(letter) else ascii(letter)[1:-1]
        for letter in words
    )


def _is_control(letter: str) -> bool:
    # C0 and C1; line separators and what reorders a line; halves of characters, from file names.
    spans = ("\0\x1f", "\x7f\x9f", "\u2028\u202e", "\u2066\u2069", "\ud800\udfff")
    return any(span[0] <= letter <= span[1] for span in spans)
