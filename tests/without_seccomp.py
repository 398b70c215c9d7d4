"""The command as it runs on a system that can't report file calls."""

import sys

from gradproof.cli import main
from gradproof.runner.files import syscalls

if __name__ == "__main__":
    syscalls.is_available = lambda: False
    sys.exit(main())
