"""Trigger events, parsed from the arguments of a git hook."""

import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cleveragents.git.objects import EMPTY_TREE, NULL_OBJECT_ID
from cleveragents.git.process import create_git_error
from cleveragents.git.repo import Repo, format_commit_message


@dataclass(frozen=True)
class TriggerEvent:
    repo: Repo
    name: str
    branch: str | None
    old_commit: str | None  # None if there is no earlier commit
    new_commit: str
    selected_paths: list[str] | None = None  # overrides the paths of the diff

    @cached_property
    def changed_paths(self) -> list[str]:
        if self.selected_paths is not None:
            return self.selected_paths
        objects = self.repo.objects
        old_tree = objects.get_tree_id(self.old_commit) if self.old_commit else EMPTY_TREE
        return [change.path for change in objects.diff_trees(old_tree, objects.get_tree_id(self.new_commit))]

    def build_template_variables(self, paths: list[str]) -> dict[str, Any]:
        commit_range = f"{self.old_commit}..{self.new_commit}" if self.old_commit else self.new_commit
        variables = {"event": self.name, "branch": self.branch or "", "commit": self.new_commit, "range": commit_range}
        return variables | {"files": paths, "changed_files": paths}


def parse_hook_events(
    repo: Repo, hook_name: str, args: list[str], stdin_rows: list[list[str]], head_state: tuple[str, ...] | None
) -> Iterator[TriggerEvent]:
    """Yield the events of a hook call. `head_state` is HEAD, its ref and ORIG_HEAD at the time of the call.

    The pre-commit framework passes environment variables instead of `args`, `stdin_rows` and `head_state`.
    """
    head = repo.resolve_commit(head_state[0] if head_state else "HEAD")
    if head_state:
        branch = head_state[1].removeprefix("refs/heads/") if head_state[1].startswith("refs/heads/") else None
    else:
        branch = repo.get_current_branch()
    from_ref, to_ref = os.environ.get("PRE_COMMIT_FROM_REF", ""), os.environ.get("PRE_COMMIT_TO_REF", "")
    if hook_name == "pre-commit":
        yield TriggerEvent(repo, hook_name, branch, head, _commit_index(repo, head))
    elif hook_name == "pre-push":
        if not stdin_rows and (remote_branch := os.environ.get("PRE_COMMIT_REMOTE_BRANCH")):
            stdin_rows = [["", to_ref or os.environ["PRE_COMMIT_LOCAL_BRANCH"], remote_branch, from_ref]]
        for *_, local_id, ref, remote_id in stdin_rows:
            if ref.startswith("refs/heads/") and local_id != NULL_OBJECT_ID and (tip := repo.resolve_commit(local_id)):
                base = _find_remote_base(repo, tip, remote_id)
                yield TriggerEvent(repo, hook_name, ref.removeprefix("refs/heads/"), base, tip)
    elif not head or (not head_state and _is_sequencer_step(repo, hook_name, args)):
        return
    elif hook_name == "post-checkout":
        old, _, is_switch = args if len(args) == 3 else (from_ref, "", os.environ.get("PRE_COMMIT_CHECKOUT_TYPE", ""))
        if is_switch == "1":
            yield TriggerEvent(repo, hook_name, branch, repo.resolve_commit(old), head)
    elif hook_name == "post-merge":
        # A squash merge commits nothing; the commit that follows it is a post-commit.
        if (args[0] if args else os.environ.get("PRE_COMMIT_IS_SQUASH_MERGE")) != "1":
            original_head = repo.resolve_commit(head_state[2] if head_state else "ORIG_HEAD")
            yield TriggerEvent(repo, hook_name, branch, original_head, head)
    else:
        first_commit = stdin_rows[0][1] if hook_name == "post-rewrite" and stdin_rows else head
        start = f"{first_commit}^"
        if hook_name == "post-rewrite" and not stdin_rows and not head_state:
            # The pre-commit framework does not forward the list of rewritten commits.
            onto_path = _get_git_directory(repo) / "rebase-merge/onto"
            start = onto_path.read_text().strip() if onto_path.exists() else start
        yield TriggerEvent(repo, hook_name, branch, repo.resolve_commit(start), head)


def _is_sequencer_step(repo: Repo, hook_name: str, args: list[str]) -> bool:
    """Return whether a rebase or cherry-pick is in progress. The hook script tests this; a hook manager does not."""
    if hook_name == "post-rewrite" and (args[0] if args else os.environ.get("PRE_COMMIT_REWRITE_COMMAND")) == "rebase":
        return False
    git_directory = _get_git_directory(repo)
    return any((git_directory / name).is_dir() for name in ("rebase-merge", "rebase-apply", "sequencer"))


def _get_git_directory(repo: Repo) -> Path:
    return Path(repo.git("rev-parse", "--absolute-git-dir"))


def _commit_index(repo: Repo, head: str | None) -> str:
    """Commit the index that the hook's environment names, since `git commit -a` and `git commit FILE` use their own."""
    result = subprocess.run(["git", "write-tree"], capture_output=True, check=False)
    if result.returncode:
        raise create_git_error("write-tree", result.stderr)
    message = format_commit_message("What is staged", {})
    return repo.create_commit(result.stdout.decode().strip(), [head] if head else [], message)


def _find_remote_base(repo: Repo, local_commit: str, remote_commit: str) -> str | None:
    if remote_tip := repo.resolve_commit(remote_commit):
        return repo.find_merge_base(remote_tip, local_commit)
    unpushed = repo.git("rev-list", "--first-parent", local_commit, "--not", "--remotes").split()
    return repo.resolve_commit(f"{unpushed[-1]}^") if unpushed else local_commit
