"""The one timeout that both ends must work out alike."""


def silence(heartbeat: float) -> float:
    """Seconds without a word after which a worker is silent, or a coordinator is given up on."""
    return 3 * heartbeat + 2
