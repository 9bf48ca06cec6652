"""Snapshot the uncommitted files of a checkout, and register the secrets in those that `.worktreeinclude` lists."""

import os
from pathlib import Path

from cleveragents.core import redaction
from cleveragents.core.redaction.config_files import MAX_FILE_BYTES, FileKind, classify_file
from cleveragents.core.stored_values import SNAPSHOT_SUBJECT
from cleveragents.git import snapshot
from cleveragents.git.credentials import find_new_secrets, read_file_content
from cleveragents.git.moves import pair_by_content
from cleveragents.git.objects import ObjectStore
from cleveragents.git.process import Git
from cleveragents.git.repo import Repo, format_commit_message
from cleveragents.git.snapshot import DEPENDENCY_DIRECTORIES, Snapshot, get_file_entry, hash_files, is_file


def snapshot_manual_edits(git: Git, objects: ObjectStore, tree: str) -> Snapshot:
    """Snapshot the staged and unstaged changes in a plan's worktree. `tree` is the tree of its HEAD.

    Unstaged deletions are omitted while the other half of a move may be: an oversized file, or an ignored copy.
    """
    if not (changed := snapshot.get_git_status(git)):
        return Snapshot(tree, {})
    staged = snapshot.get_staged_tree(git, objects, tree)
    selection = snapshot.select_paths(git, objects, staged, (path for path in changed if changed[path][1] != " "))
    deleted = snapshot.find_deleted_files(objects, staged, git.cwd, selection.included)
    lost_paths = {path: selection.omitted[path] for path in selection.oversized}
    if deleted:
        moved_paths = {source for source, _ in pair_by_content(objects, git.cwd, deleted, selection.included)}
        unpaired = {path: entry for path, entry in deleted.items() if path not in moved_paths}
        for source, path in pair_by_content(objects, git.cwd, unpaired, _list_ignored_files(git, "--exclude-standard")):
            lost_paths[path] = f"git ignores it, and it has the content of the deleted {source}"
    withheld = dict.fromkeys(unpaired if deleted and lost_paths else (), "a deletion that may be half of a move")
    entries = hash_files(git, objects, staged, (path for path in selection.included if path not in withheld))
    return Snapshot(objects.edit_tree(staged, entries), selection.omitted | lost_paths | withheld, list(lost_paths))


def commit_uncommitted_work(checkout: Git, repo: Repo, head: str) -> tuple[str, Snapshot]:
    """Return a commit on `head` of the checkout's files, or `head` if they match it. The checkout is not changed.

    A file with a credential that `head` lacks is omitted, and its blob is not written.
    """
    objects, root, tree = repo.objects, checkout.cwd, repo.objects.get_tree_id(head)
    if not (changed := snapshot.get_git_status(checkout)):
        return head, Snapshot(tree, {})
    included_paths = set(register_included_secrets(root))
    staged = snapshot.get_staged_tree(checkout, objects, tree)
    unstaged_paths = [path for path in changed if changed[path][1] != " " and path not in included_paths]
    selection = snapshot.select_paths(checkout, objects, staged, unstaged_paths)
    paths = [*selection.included, *(path for path in changed if changed[path][1] == " ")]
    new_files = (path for path in paths if not get_file_entry(objects, tree, path) and is_file(root, path))
    secret_paths = {path: "it holds a credential" for path in new_files if _is_credential_file(root, path)}
    secret_paths |= find_new_secrets(objects, tree, root, paths, paths)
    entries = hash_files(checkout, objects, staged, (path for path in selection.included if path not in secret_paths))
    entries |= {path: get_file_entry(objects, tree, path) for path in secret_paths}
    result = Snapshot(objects.edit_tree(staged, entries), selection.omitted | secret_paths)
    if result.tree == tree:
        return head, result
    return repo.create_commit(result.tree, [head], format_commit_message(SNAPSHOT_SUBJECT, {})), result


def register_included_secrets(checkout: Path) -> list[str]:
    """Register the secrets in the untracked files that `.worktreeinclude` lists. Return the paths of those files."""
    if not (checkout / ".worktreeinclude").is_file():
        return []
    paths = _list_ignored_files(Git(checkout), "--exclude-from=.worktreeinclude")
    for path in paths:
        if (checkout / path).is_file() and classify_file(path) is not FileKind.OTHER:
            with (checkout / path).open("rb") as file:
                redaction.register_file_secrets(path, file.read(MAX_FILE_BYTES + 1))
    return paths


def _list_ignored_files(git: Git, rules_option: str) -> list[str]:
    """Return the untracked files that the rules match. git does not enter dependency directories."""
    pathspecs = [f":(exclude,glob)**/{name}/**" for name in DEPENDENCY_DIRECTORIES]
    options = ("-z", "--others", "--ignored", rules_option)
    paths = git.with_env(GIT_LITERAL_PATHSPECS="0").read_fields("ls-files", *options, "--", ".", *pathspecs)
    return [path for path in paths if os.path.basename(path) not in DEPENDENCY_DIRECTORIES]  # such as a link to one


def _is_credential_file(root: Path, path: str) -> bool:
    """Return whether the file's key names mark it as secret. `find_new_secrets` checks the formats of values."""
    data = read_file_content(root, path)
    return not redaction.find_labels(data) and redaction.is_secret_file(path, data)
