"""Keeps text from traces harmless on a terminal or in a log."""


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
