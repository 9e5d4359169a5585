"""Child processes that can't outlive the server, however it ends and whatever they are doing.

Each child leads a process group and keeps a shell in it, blocked on a pipe from the server. When
the pipe closes, the shell kills the group. Unlike a thread, a shell needs nothing from a process
that is stuck in native code, and unlike `prctl` it exists on macOS.
"""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_GUARD = 'trap "" HUP INT TERM; read -r line; rm -rf -- "$1"; kill -s KILL 0'


class Child(subprocess.Popen[bytes]):
    def __init__(self, target: str, argument: object, fds: Sequence[int], scratch: Path) -> None:
        """Call `target` (`module:function`) in a fresh interpreter that inherits `fds`.

        The folder `scratch` is removed if the server dies.
        """
        command = [sys.executable, "-P", "-m", __spec__.name, target]
        super().__init__(command, 0, stdin=subprocess.PIPE, pass_fds=fds, start_new_session=True)
        assert self.stdin is not None
        with suppress(BrokenPipeError):
            pickle.dump((scratch, pickle.dumps(argument)), self.stdin)

    def end(self) -> None:
        """Kill it, with its guard and any compiler that it started."""
        assert self.stdin is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        self.stdin.close()
        # As a container's first process, the server inherits the rest of the group.
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-self.pid, 0)


def _main() -> None:
    scratch, argument = pickle.load(sys.stdin.buffer)
    guard = ["/bin/sh", "-c", _GUARD, "opmill-guard", str(scratch)]
    _guard = subprocess.Popen(guard, env={"PATH": os.defpath})
    pkgutil.resolve_name(sys.argv[1])(pickle.loads(argument))


if __name__ == "__main__":
    _main()
