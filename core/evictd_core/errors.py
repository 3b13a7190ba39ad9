"""The error that blames the input, and the way that users' text appears in messages."""


class InputError(ValueError):
    """Something that a user gave cannot be used. The message is complete without a traceback."""


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot forge a log line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
