"""Submodules in a worktree: plain files at the pinned commit, which commands can read and build against."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from cleveragents.git.objects import EMPTY_TREE
from cleveragents.git.process import Git

GITLINK = re.compile(rb"(?:^|\0)160000 ([0-9a-f]{40}) \d\t([^\0]+)")


@dataclass(frozen=True)
class Submodule:
    path: str
    git: Git
    commit: str

    def restore_files(self) -> None:
        self.git.cwd.mkdir(parents=True, exist_ok=True)
        self.git("read-tree", "--reset", "-u", self.commit)
        self.git("clean", "-ffdxq")

    def is_changed(self) -> bool:
        return not self.git.cwd.is_dir() or bool(self.git("ls-files", "--modified", "--others", "--exclude-standard"))


def populate_submodules(git: Git, checkout: Path, index_directory: Path, prefix: str = "") -> Iterator[Submodule]:
    """Populate and yield each submodule from its clone in `checkout`. An unfetched submodule stays empty."""
    listing = git.run_command("ls-files", "--stage", "-z").stdout
    for commit_id, name in GITLINK.findall(listing) if b"160000 " in listing else ():
        path, commit = prefix + os.fsdecode(name), commit_id.decode()
        git_dir = _find_git_dir_with_commit(checkout / path, commit)
        directory = git.cwd / os.fsdecode(name)
        index_directory.mkdir(exist_ok=True)
        index_path = index_directory / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        submodule_git = replace(git, cwd=directory, env={}).with_env(
            GIT_DIR=git_dir or git.env["GIT_DIR"], GIT_WORK_TREE=str(directory), GIT_INDEX_FILE=str(index_path)
        )
        Path(f"{index_path}.lock").unlink(missing_ok=True)
        submodule = Submodule(path, submodule_git, commit if git_dir else EMPTY_TREE)
        submodule.restore_files()
        yield submodule
        yield from populate_submodules(submodule_git, checkout, index_directory, f"{path}/")


def _find_git_dir_with_commit(directory: Path, commit: str) -> str | None:
    git = Git(directory)
    if not (directory / ".git").exists() or git.run_command("cat-file", "-e", commit, ok_codes=None).returncode:
        return None
    return git("rev-parse", "--absolute-git-dir")
