"""`python -m evictd.trials.demo.lifeline MODULE ARGUMENT...` runs a module until standard input closes.

The demo holds the other end, so its children stop even if it is killed outright.
"""

import os
import runpy
import signal
import sys
import threading
import time

GRACE_SECONDS = 5


def _stop_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
