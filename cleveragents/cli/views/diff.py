"""Diff rendering and paging. No file in the plan's tree can affect either."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cleveragents.cli import base, output
from cleveragents.git.objects import EXECUTABLE_MODE, FILE_MODE
from cleveragents.git.process import Git, get_clean_environment
from cleveragents.git.repo import Repo

# Each option overrides a git setting that could hide a change from the reviewer.
FULL_DIFF_OPTIONS = ("--no-textconv", "--no-relative", "--submodule=short", "--ignore-submodules=none")
ANSI_COLOR_PATTERN = re.compile(r"(\x1b\[[0-9;:]*m)")
EXEC_FAILURE_CODES = (126, 127)  # the shell's exit codes for "not executable" and "not found"


@dataclass(frozen=True)
class DiffRenderer:
    repo: Repo
    git: Git
    operands: list[str]
    has_external_diff: bool  # diff.external

    def list_paths(self) -> set[str]:
        return set(os.fsdecode(self._run_diff("--name-only", "--no-renames", "-z")).split("\0")[:-1])

    def render_patch(self, stat: bool) -> bytes:
        """Return the exact bytes of the patch, ignoring settings that would make `git apply` reject it."""
        context = ["--unified=1"] if self.repo.config.get("diff.context") == "0" else []
        return self._run_diff(*["--stat"] if stat else ["--binary", "--src-prefix=a/", "--dst-prefix=b/", *context])

    def render_for_terminal(self, stat: bool) -> str:
        """Return the diff with control characters escaped. Only color codes that are not from the repo remain."""
        stat_options = ["--stat"] if stat else []
        plain_text = _decode_output(self._run_diff(*stat_options))
        use_color = output.get_format() == "color" or (
            output.supports_color(sys.stdout) and self.git("config", "--get-colorbool", "color.diff", "true") == "true"
        )
        # An external tool's color codes are indistinguishable from a file's, so it is skipped if the patch has any.
        if self.has_external_diff and not stat and not output.UNSAFE_PATTERN.search(plain_text.replace("\r\n", "\n")):
            parts = ANSI_COLOR_PATTERN.split(_decode_output(self._run_diff("--ext-diff")).replace("\r\n", "\n"))
            parts[::2] = map(output.escape_control_chars, parts[::2])  # the odd indexes are color codes
            return "".join(parts if use_color else parts[::2])
        colored_text = _decode_output(self._run_diff(*stat_options, "--color=always")) if use_color else plain_text
        if output.UNSAFE_PATTERN.search(plain_text):
            return "\n".join(_sanitize_lines(plain_text.split("\n"), colored_text.split("\n")))
        return colored_text

    def _run_diff(self, *options: str) -> bytes:
        order_file = self.repo.config.get("diff.orderfile")
        order_options = [f"-O{self.repo.root / os.path.expanduser(order_file)}"] if order_file else []
        args = ["--no-color", "--no-ext-diff", *FULL_DIFF_OPTIONS, *order_options, *options, *self.operands]
        return self.git.run_command("diff", *args).stdout


@contextmanager
def open_diff(repo: Repo, before: str, after: str, paths: Sequence[str]) -> Iterator[DiffRenderer]:
    """Yield a renderer that runs git in a temporary directory with only the `.gitattributes` files of `before`.

    The checkout may be the plan's, and attributes can hide a file's changes or select one of the user's diff programs.
    """
    has_external_diff = bool(os.environ.get("GIT_EXTERNAL_DIFF") or repo.config.get("diff.external"))
    pathspecs = [_build_pathspec(repo, path) for path in paths]
    with tempfile.TemporaryDirectory(prefix="cleveragents-diff-") as directory:
        (cwd := Path(directory, repo.relative_cwd)).mkdir(parents=True, exist_ok=True)
        if not has_external_diff:
            _copy_attributes(repo, before, after, Path(directory))
        git_env = {"GIT_DIR": str(repo.git_dir), "GIT_WORK_TREE": directory, "GIT_INDEX_FILE": f"{directory}/.git"}
        # git sets these for a program whose output is piped to a pager.
        pager_env = {"COLUMNS": str(output.get_terminal_width()), "GIT_PAGER_IN_USE": "true"}
        git = Git(cwd, git_env | pager_env | {"GIT_LITERAL_PATHSPECS": "0"})
        yield DiffRenderer(repo, git, [before, after, "--", *pathspecs], has_external_diff)


def show_in_pager(repo: Repo, text: str) -> bool:
    """Show `text` in the pager that `git diff` would use. Return False if there is none, or it cannot start."""
    if not text or not sys.stdout.isatty() or not repo.is_config_enabled("pager.diff", default=True):
        return False
    diff_pager = repo.config.get("pager.diff", "true")
    uses_default_pager = "GIT_PAGER" in os.environ or diff_pager.lower() in ("true", "yes", "on", "1")
    pager = repo.git("var", "GIT_PAGER", ok_codes=None) if uses_default_pager else diff_pager
    if pager in ("", "cat"):
        return False
    environment = {"LESS": "FRX", "LV": "-c", "COLUMNS": str(output.get_terminal_width())} | get_clean_environment()
    previous_handler = signal.signal(signal.SIGINT, lambda *_: None)  # the pager handles Ctrl-C while it runs
    try:
        # In the checkout, a relative path in the pager setting could resolve to a file that a plan wrote.
        process = subprocess.run(pager, shell=True, input=text.encode(), cwd=repo.common_dir, env=environment)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return process.returncode not in EXEC_FAILURE_CODES


def _build_pathspec(repo: Repo, path: str) -> str:
    absolute_path = Path(os.path.normpath(repo.root / repo.relative_cwd / path))
    if os.path.isabs(path):
        absolute_path = absolute_path.parent.resolve() / absolute_path.name
    if not path or not absolute_path.is_relative_to(repo.root):
        raise base.UsageError(f"{path!r} is not a path in this repo.", f"Pass a path below {repo.root}.")
    return f":(top){'/'.join(absolute_path.relative_to(repo.root).parts)}" if os.path.isabs(path) else path


def _copy_attributes(repo: Repo, before: str, after: str, directory: Path) -> None:
    objects = repo.objects
    parents = {parent for change in objects.diff_trees(before, after) for parent in PurePosixPath(change.path).parents}
    for file in (parent / ".gitattributes" for parent in parents if not parent.is_absolute()):
        entry = objects.get_entry(before, str(file))
        if entry and entry.mode in (FILE_MODE, EXECUTABLE_MODE) and not {"..", ".git"}.intersection(file.parts):
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
            (directory / file).write_bytes(objects.read_object(entry.id))


def _sanitize_lines(plain_lines: list[str], colored_lines: list[str]) -> Iterator[str]:
    """Yield git's colored line if its text is safe, or else escape it. A CRLF is shown only if it is the change."""
    changed = {line for line in plain_lines if line.startswith(("+", "-"))}
    for line, colored_line in zip(plain_lines, colored_lines, strict=True):
        opposite_line = {"+": "-", "-": "+"}.get(line[:1], "") + line[1:-1]
        text = line if opposite_line in changed else line.removesuffix("\r")
        if not output.UNSAFE_PATTERN.search(text):
            yield colored_line.replace("\r", "")
        elif line[:1] in "+-" and (color_match := ANSI_COLOR_PATTERN.match(colored_line)):
            yield f"{color_match[0]}{output.escape_control_chars(text)}\x1b[m"
        else:
            yield output.escape_control_chars(text)


def _decode_output(stdout: bytes) -> str:
    return stdout.decode(errors="replace")
