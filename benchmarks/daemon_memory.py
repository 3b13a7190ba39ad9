"""The daemon's peak resident memory with 1,000 tables: after 500 decisions, and then under a crowd of callers."""

import hashlib

from tests.support.crowds import crowd, job_with_history, peak_mib
from tests.support.daemon import Daemon

TABLES, DECISIONS = 1000, 500


def main():
    print("name length  peak MiB: idle  with history  under a crowd (target 128)  decisions kept")
    for length in (16, 256):
        names = [hashlib.shake_128(b"%d" % number).hexdigest(length // 2) for number in range(TABLES)]
        with Daemon("--memory-target", "1TiB") as daemon:
            idle = peak_mib(daemon)
            with job_with_history(daemon, names, DECISIONS):
                with_history = peak_mib(daemon)
                crowd(daemon)
                kept = len(daemon.history())
                print(
                    f"{length:11}{idle:16.0f}{with_history:14.0f}{peak_mib(daemon):15.0f}{kept:29}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
