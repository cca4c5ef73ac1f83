"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """File names and labels may hold escape sequences, which must not reach a terminal as such."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
