"""A real daemon and two real trainers, started, watched and stopped from one process."""
