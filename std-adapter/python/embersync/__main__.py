"""The `embersync` command."""

import signal
import sys

from embersync._native import run_command


def main() -> int:
    # Python's handler only sets a flag, which the interpreter never checks while the command runs.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command([sys.executable, sys.argv[0]], ["embersync", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
