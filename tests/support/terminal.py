"""Runs a command on a pseudo-terminal, as a person's shell would."""

import fcntl
import os
import pty
import re
import signal
import subprocess
import termios
from contextlib import contextmanager, suppress

CTRL_C = b"\x03"


class Terminal:
    def __init__(self, process, line):
        self.process, self._line, self._shown = process, line, b""

    @property
    def text(self):
        """All that was ever drawn, without colors and the cursor's moves."""
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", self._shown.decode(errors="replace"))

    def wait_for(self, pattern):
        while not (found := re.search(pattern, self.text)):
            assert self._read(), f"it ended without {pattern}:\n{self.text}"
        return found

    def press(self, keys):
        os.write(self._line, keys)

    def exit_code(self):
        while self._read():
            pass
        return self.process.wait()

    def _read(self):
        with suppress(OSError):  # how a terminal ends
            more = os.read(self._line, 2**16)
            self._shown += more
            return more
        return b""


def _take_the_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # tests that run in the background inherit it ignored


@contextmanager
def on_terminal(*command):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"TERM": "xterm", "COLUMNS": "110", "LINES": "50", "PYTHONUTF8": "1"},
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=_take_the_terminal,
    )
    os.close(theirs)
    try:
        yield Terminal(process, ours)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
