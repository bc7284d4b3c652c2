"""What a person sees who starts the server by hand."""

import os
import pty
import subprocess
import termios

from tests.support.server import LORAKEET


def test_a_terminal_shows_progress_until_the_server_listens(tiny_model, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [LORAKEET, "serve", tiny_model, "--port=0", "--device=cpu", f"--cache-dir={tmp_path}"]
    shown = b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal) as server:
        os.close(terminal)
        try:
            while b"Serving" not in shown:
                shown += os.read(screen, 4096)
        finally:
            server.terminate()
    os.close(screen)
    assert b"\rLoading weights:   0%" in shown
