"""Run the CLI in a new interpreter, attached to a pseudo-terminal or with import profiling."""

import os
import pty
import re
import termios

from support.cli_driver import Project


def run_in_terminal(project, *args, input=b"", env=None, columns=80, cwd=None):
    """Run a command in a pseudo-terminal, send it `input`, and return its exit code and output."""
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, columns))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
    environment = {"TERM": "xterm", "PAGER": "cat", **(env or {})}
    process = Project.start_cli(project, *args, **streams, env=environment, cwd=cwd)
    os.close(slave_fd)
    os.write(master_fd, input)
    output = b""
    with open(master_fd, "rb", buffering=0) as terminal:
        try:
            while chunk := terminal.read(65536):
                output += chunk
        except OSError:  # Linux raises EIO once the slave side is closed.
            pass
    return process.wait(), output.decode().replace("\r\n", "\n")


def list_imported_modules(project, *args, env=None):
    """Return the names of the modules that a command imports."""
    with Project.start_cli(project, *args, env={"PYTHONPROFILEIMPORTTIME": "1", **(env or {})}) as process:
        return set(re.findall(r"\| +([\w.]+)\n", process.communicate()[1].decode()))


def strip_color(output):
    return re.sub(r"\x1b\[[0-9;]*m", "", output)
