"""`python -m evictd_worker.tables.compile`: fill the cache of kernels, so that trainers start without compiling.

They serve one version of evictd, numba and Python, and one type of CPU. A filled cache may be read-only; what it lacks
goes to the user's cache folder. With nowhere to write, each process compiles anew.
"""

import argparse
import os
import sys
import time

from llvmlite import binding

from evictd_worker.tables.native.jit import compile_kernels

_ABOUT = """Compile all of evictd's kernels, and keep them for later processes: in NUMBA_CACHE_DIR if it is set, or else
beside the package, or in the user's cache folder if that cannot be written. They serve one type of CPU. To serve
many, set NUMBA_CPU_NAME=x86-64-v3 and NUMBA_CPU_FEATURES='', both now and in training."""


def main() -> None:
    argparse.ArgumentParser(prog="python -m evictd_worker.tables.compile", description=_ABOUT).parse_args()
    started = time.monotonic()
    folders = compile_kernels()
    if None in folders:
        sys.exit("evictd: no cache folder can be written; set NUMBA_CACHE_DIR to one that can")
    cpu = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    where = os.path.commonpath(list(filter(None, folders)))
    print(
        f"{len(folders)} kernels for the CPU {cpu} are ready under {where} ({time.monotonic() - started:.1f} s)"
    )


if __name__ == "__main__":
    main()
