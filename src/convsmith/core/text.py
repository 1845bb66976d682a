"""Users' text on its way to a terminal."""


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file can't drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
