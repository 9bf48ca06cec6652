"""The user's repository: its paths, configuration, refs and history."""

import copy
import hashlib
import os
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from cleveragents.core import files
from cleveragents.core.errors import EXIT_USAGE, Error, NotARepoError
from cleveragents.core.redaction import redact_text
from cleveragents.git.objects import NULL_OBJECT_ID, ObjectStore
from cleveragents.git.process import Coprocess, Git, create_git_error

MIN_GIT_VERSION = (2, 38)  # merge-tree --write-tree
RESCUE_REF_PREFIX = "refs/cleveragents/rescue/"
LOOSE_OBJECT_FSYNC_COMPONENTS = {"loose-object", "objects", "committed", "added", "all"}
DEFAULT_IDENTITY = "CleverAgents <cleveragents@localhost>"


class RefMovedError(Exception):
    """Another process updated the ref first."""


class Repo:
    def __init__(self, directory: Path) -> None:
        options = ("--show-object-format", "--path-format=absolute", "--git-common-dir", "--git-dir", "--show-toplevel")
        result = Git(directory).run_command("rev-parse", *options, "--show-prefix", ok_codes=None)
        if b"not a git repository" in result.stderr or b"must be run in a work tree" in result.stderr:
            hint = "Go to a git checkout, or make one here: git init && git add -A && git commit -m 'First commit'"
            raise NotARepoError(f"{directory} is not in a git checkout.", hint)
        if result.returncode:
            raise create_git_error("rev-parse", result.stderr)
        object_format, *paths = os.fsdecode(result.stdout).removesuffix("\n").split("\n")
        if len(paths) != 4:
            require_recent_git(Git(directory))
            raise Error("bad_path", "The path of this directory contains a line break.", "Rename it.", EXIT_USAGE)
        if object_format != "sha1":
            message = f"This repository uses the object format {object_format}, which is not supported."
            raise Error("unsupported_repo", message, "Use a SHA-1 repository. Nothing was written.", EXIT_USAGE)
        self.relative_cwd = paths.pop().removesuffix("/")  # `directory`, relative to `root`
        self.common_dir, self.git_dir, self.root = (Path(path).resolve() for path in paths)
        self.git = Git(self.root)
        self.objects = ObjectStore(self.common_dir / "objects", self.git)
        self.private_objects: Path | None = None  # an alternative directory for new objects
        self.shared_repo = self  # this repo without `private_objects`
        self.local_dir = self.common_dir / "cleveragents"
        self._git_version = ""
        self._ref_updater = Coprocess(self.git, "update-ref", "-m", "cleveragents", "--stdin")

    def with_private_objects(self, directory: Path) -> Repo:
        """Return this repo, with new objects written to `directory`. No ref may point to those."""
        files.write_atomically(directory / "info/alternates", bytes(self.common_dir / "objects") + b"\n")
        repo = copy.copy(self)
        repo.private_objects, repo.git = directory, self.git.with_env(GIT_OBJECT_DIRECTORY=str(directory))
        repo.objects = ObjectStore(directory, repo.git)
        return repo

    @cached_property
    def state_dir(self) -> Path:
        """The directory, outside the repo, for its worktrees and caches."""
        directory = self.common_dir.parent if self.common_dir.name == ".git" else self.common_dir
        digest = hashlib.sha256(bytes(self.common_dir)).hexdigest()[:10]
        return files.get_state_dir() / "repos" / f"{re.sub(r'[^A-Za-z0-9_-]', '', directory.name)[:30]}-{digest}"

    def claim_state_dir(self) -> Path:
        """Return `state_dir`, after recording the repo's path in it so that `gc` can detect a deleted repo."""
        if not (owner := self.state_dir / "owner").exists():
            files.write_atomically(owner, bytes(self.common_dir))
        return self.state_dir

    @cached_property
    def config(self) -> dict[str, str]:
        """git's settings, with section and key in lower case."""
        rows = (row.partition("\n") for row in Git(self.root, settings=()).read_fields("config", "--list", "-z"))
        return {key: value if has_value else "true" for key, has_value, value in rows}

    def require_recent_git(self) -> str:
        self._git_version = self._git_version or require_recent_git(self.git)
        return self._git_version

    def is_config_enabled(self, key: str, default: bool = False) -> bool:
        return self.config.get(key, str(default)).lower() not in ("false", "no", "off", "0", "")

    def resolve_commit(self, revision: str) -> str | None:
        arguments = ("--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        commit = self.git("rev-parse", *arguments, ok_codes=None)
        return commit if len(commit) == len(NULL_OBJECT_ID) else None

    def get_branch_tip(self, branch: str) -> str | None:
        return self.list_refs(f"refs/heads/{branch}").get(f"refs/heads/{branch}")

    def get_current_branch(self) -> str | None:
        return self.git("symbolic-ref", "--quiet", "HEAD", ok_codes=(0, 1)).removeprefix("refs/heads/") or None

    def list_refs(self, *prefixes: str) -> dict[str, str]:
        output = self.git("for-each-ref", "--format=%(objectname) %(refname)", *prefixes)
        return {ref: object_id for object_id, ref in (row.split(" ", 1) for row in output.split("\n") if row)}

    def update_ref(self, ref: str, new_id: str | None, old_id: str | None, is_durable: bool = False) -> None:
        """Set `ref` to `new_id` if it is at `old_id`. None means no ref. `is_durable` overrides `core.fsync`."""
        self.flush_objects_if_configured()
        request = f"start\nupdate {ref} {new_id or NULL_OBJECT_ID} {old_id or NULL_OBJECT_ID}\ncommit\n"
        try:
            if is_durable:
                self.git.with_settings("core.fsync=all")(*self._ref_updater.args, input=os.fsencode(request))
            else:
                self._ref_updater.send_request(os.fsencode(request), response_count=2, separator=b"\n")
        except Error:
            if self.list_refs(ref).get(ref) != old_id:
                raise RefMovedError(ref) from None
            raise

    def flush_objects_if_configured(self) -> None:
        """Apply `core.fsync` to the objects that libgit2 wrote, which ignores that setting."""
        components = {name.strip() for name in self.config.get("core.fsync", "").split(",")}
        if components & LOOSE_OBJECT_FSYNC_COMPONENTS or self.is_config_enabled("core.fsyncobjectfiles"):
            self.objects.flush_new_objects()

    def close(self) -> None:
        """Stop the ref update coprocess. A process that opens many repos must call this."""
        self._ref_updater.close()

    def create_rescue_ref(self, name: str, commit: str) -> str:
        """Create and return a ref that keeps `commit` reachable."""
        ref = f"{RESCUE_REF_PREFIX}{name}-{commit[:8]}"
        self.flush_objects_if_configured()
        self.git("update-ref", ref, commit)
        return ref

    def find_merge_base(self, first: str, second: str) -> str | None:
        return first if first == second else self.git("merge-base", first, second, ok_codes=(0, 1)) or None

    def is_ancestor(self, ancestor: str, descendant: str) -> bool:
        if ancestor == descendant:
            return True
        return self.git.run_command("merge-base", "--is-ancestor", ancestor, descendant, ok_codes=None).returncode == 0

    @cached_property
    def identities(self) -> tuple[str, str]:
        """Author and committer, each as `Name <email>`."""
        author, committer = (self.git("var", f"GIT_{role}_IDENT", ok_codes=None) for role in ("AUTHOR", "COMMITTER"))
        return author.rsplit(" ", 2)[0] or DEFAULT_IDENTITY, committer.rsplit(" ", 2)[0] or DEFAULT_IDENTITY

    def create_commit(self, tree: str, parents: Sequence[str], message: str) -> str:
        now = f" {int(time.time())} {time.strftime('%z')}"
        author, committer = self.identities
        return self.objects.write_commit(tree, parents, message, author + now, committer + now)

    def create_signed_commit(self, tree: str, parents: Sequence[str], message: str) -> str:
        """Write a commit, signed if `commit.gpgsign` is set, and return its id."""
        if not self.is_config_enabled("commit.gpgsign"):
            return self.create_commit(tree, parents, message)
        args = ["commit-tree", "-S", *(word for parent in parents for word in ("-p", parent)), tree]
        encoded_message = message.encode(errors="replace")
        # The signing program needs this session's terminal to prompt for a passphrase.
        result = self.git.run_command(*args, input=encoded_message, ok_codes=None, start_new_session=False)
        if result.returncode:
            stderr = result.stderr.decode(errors="replace").strip()
            raise Error("signing_failed", f"Signing failed: {stderr}", "Nothing was applied. Fix the signer and retry.")
        return result.stdout.decode().strip()


def require_recent_git(git: Git) -> str:
    version = git("version").removeprefix("git version ")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < MIN_GIT_VERSION:
        raise Error("old_git", f"git {version} is too old.", "Install git 2.38 or newer.")
    return version


def _is_printable(char: str) -> bool:
    return char.isprintable() or char == "\u200b"  # a zero-width space stops "Fixes #1" from closing an issue


def format_single_line(text: str, width: int = 72) -> str:
    """Return `text` as one redacted line of at most `width` characters, for a commit subject or trailer."""
    line = " ".join("".join(char if _is_printable(char) else " " for char in redact_text(text)[: width * 20]).split())
    return line if len(line) <= width else line[: width - 3].rstrip() + "..."


def format_commit_message(subject: str, trailers: Mapping[str, object], body: str = "") -> str:
    lines = ("".join(filter(_is_printable, line.expandtabs())) for line in redact_text(body).strip().splitlines())
    # Indent lines that git would parse as the end of the message, a comment or a trailer.
    text = "\n".join(f" {line}" if re.match(r"---|#|[\w-]+:", line) else line for line in map(str.rstrip, lines))
    footer = "\n".join(f"{key}: {format_single_line(str(value), 200)}" for key, value in trailers.items())
    return "\n\n".join(part for part in (format_single_line(subject), text, footer) if part) + "\n"
