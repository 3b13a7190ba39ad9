"""The coordinator: holds a training job to one memory budget."""

from evictd_core.balance import balance

__all__ = ["balance"]
