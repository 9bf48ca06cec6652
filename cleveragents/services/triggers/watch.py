"""File changes as triggers. CleverAgents writes only commits or outside the checkout, so it cannot trigger itself."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import watchfiles

from cleveragents.core import config
from cleveragents.core.errors import Error
from cleveragents.git.repo import Repo
from cleveragents.git.uncommitted import commit_uncommitted_work
from cleveragents.plans.local import notices
from cleveragents.services.plan_context import NON_INTERACTIVE
from cleveragents.services.triggers import dispatch
from cleveragents.services.triggers.trigger_events import TriggerEvent
from cleveragents.tools.permissions.paths import is_record_path

MAX_DEBOUNCE_MS = 60_000


def watch_checkout(repo: Repo, debounce_seconds: float) -> Iterator[list[str]]:
    """Yield the names of the plans that each batch of changes starts. Yield [] when ready, and about once a second."""

    def is_outside_git(_change: watchfiles.Change, path: str) -> bool:
        return ".git" not in Path(path).relative_to(repo.root).parts

    batches = watchfiles.watch(
        repo.root,
        watch_filter=is_outside_git,
        step=round(debounce_seconds * 1000),
        debounce=MAX_DEBOUNCE_MS,
        rust_timeout=1000,
        yield_on_timeout=True,
    )
    for changes in batches:
        saved_paths = {str(Path(path).relative_to(repo.root)) for _, path in changes}
        yield list(_handle_saved_files(repo, saved_paths)) if saved_paths else []


def _handle_saved_files(repo: Repo, saved_paths: set[str]) -> Iterator[str]:
    if not (head := repo.resolve_commit("HEAD")):
        return
    # Use only the paths that differ from HEAD, which excludes ignored files and those that an apply or checkout wrote.
    snapshot_commit, _ = commit_uncommitted_work(repo.git, repo, head)
    event = TriggerEvent(repo, "change", repo.get_current_branch(), head, snapshot_commit)
    prefixes = tuple(f"{path}/" for path in saved_paths)  # a new directory's files can be written before it is watched
    paths = [path for path in event.changed_paths if path in saved_paths or path.startswith(prefixes)]
    for path in (path for path in paths if is_record_path(path) and (repo.root / path).is_file()):
        try:
            draft_event = TriggerEvent(repo, "change", event.branch, None, head)
            yield from dispatch.start_draft(draft_event, path, config.read_text(repo.root / path))
        except Error as error:
            notices.post_notice(repo, f"{error.message} {error.hint}")
    if code_paths := [path for path in paths if not is_record_path(path)]:
        yield from dispatch.dispatch_event(replace(event, selected_paths=code_paths), NON_INTERACTIVE)
