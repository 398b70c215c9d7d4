"""The first process of `gradproof run SCRIPT`. It is given "file" or "module", then SCRIPT."""

from __future__ import annotations

import atexit
import gc
import os
import sys
import threading
from typing import NoReturn

from gradproof.runner.inside.agent import join_the_run
from gradproof.runner.inside.buffers import flush_files
from gradproof.runner.script import Script


def run(script: Script) -> int:
    """Run the script, and return its exit code. Its traceback goes into the report."""
    agent, pid = join_the_run(), os.getpid()
    assert agent is not None
    try:
        script.run()
    except BaseException as error:
        if os.getpid() != pid:  # the script forked, and this is its child leaving
            raise
        agent.endings.forget_exit()
        agent.endings.raised(error)
        if agent.endings.failure is not None:
            agent.endings.end()  # now, because threads or exit handlers may take long
            chosen = error.code if isinstance(error, SystemExit) else None
            return chosen if isinstance(chosen, int) else 1
    else:
        agent.endings.forget_exit()
    return 0


def run_in_fork(script: Script) -> NoReturn:
    """The same in a fork of the command, which has to end as Python would without returning."""
    code = 1
    try:
        atexit._clear()  # those of the command's caller
        gc.freeze()
        code = run(script)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
    except SystemExit as exit:  # in a fork of the script's own
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    finally:
        flush_files()
        os._exit(code)


if __name__ == "__main__":
    sys.exit(run(Script(sys.argv[2], sys.argv[3:], module=sys.argv[1] == "module")))
