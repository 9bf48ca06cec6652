"""Finding refs, objects and state files that a power loss or a full disk has damaged, each with its repair."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cleveragents.core import files
from cleveragents.core.constants import BRANCH_PREFIX, SHORT_ID_LENGTH
from cleveragents.core.errors import Error
from cleveragents.git.repo import Repo
from cleveragents.plans.local.options import read_state_file
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.sandbox import pool
from cleveragents.sandbox.recovery import recover_slot


def find_damage(repo: Repo, store: PlanStore) -> dict[str, Error]:
    """Return an error for each damaged item, by plan name or by path. `store` must have loaded its plans."""
    empty_objects = [path for path in (repo.common_dir / "objects").glob("??/*") if _is_empty_file(path)]
    if empty_objects and _is_head_damaged(repo):  # every comparison below needs it
        message = f"The commit at HEAD is damaged. These object files are empty: {', '.join(map(str, empty_objects))}"
        hint = f"Restore it from a remote or from `git reflog`, after: {_format_rm_command(empty_objects)}"
        return {"HEAD": Error("damaged_state", message, hint)}
    suspect_names = [*store.load_errors, *(store.local_names if empty_objects else ())]
    errors = {name: error for name in suspect_names if (error := _check_branch(repo, name, empty_objects))}
    if empty_objects and not errors:
        message = f"These object files are empty: {', '.join(map(str, empty_objects))}"
        errors["objects"] = Error("damaged_state", message, f"Run: {_format_rm_command(empty_objects)} && git fsck")
    path_errors = dict([*_check_private_refs(repo), *_check_state_files(repo), *_check_slots(repo)])
    return store.load_errors | errors | path_errors


def _is_empty_file(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return not path.name.startswith("tmp_") and path.stat().st_size == 0
    return False


def _is_head_damaged(repo: Repo) -> bool:
    result = repo.git.run_command("rev-list", "--objects", "--quiet", "HEAD", "--max-count=1", "--", ok_codes=None)
    return result.returncode != 0


def _check_private_refs(repo: Repo) -> Iterator[tuple[str, Error]]:
    """Yield an error for each empty private ref, which makes `git gc` and `git fetch` fail."""
    for path in (repo.common_dir / "refs/cleveragents").rglob("*"):
        if path.is_file() and path.suffix != ".lock" and _is_empty_file(path):
            hint = f"Delete it: {_format_rm_command([path])}"
            yield str(path), Error("damaged_state", f"The ref {path} is empty.", hint)


def _check_branch(repo: Repo, name: str, empty_objects: list[Path]) -> Error | None:
    ref = f"refs/heads/{BRANCH_PREFIX}{name}"
    tip = repo.list_refs(ref).get(ref)
    if tip and _is_intact(repo, tip):
        return None
    message = f"The branch of plan {name} has a damaged {'object' if tip else 'ref'}."
    commit = next((commit for commit in _read_reflog(repo, ref) if _is_intact(repo, commit)), None)
    obsolete_paths = list(empty_objects) if tip else [*empty_objects, repo.common_dir / ref]
    if tip or empty_objects:  # the journal would show the agent steps that are lost
        obsolete_paths += repo.local_dir.glob(f"plans/*{name[-SHORT_ID_LENGTH:].upper()}/journal.jsonl")
    update_command = shlex.join(["git", "update-ref", *([ref, commit] if commit else ["-d", ref])])
    outcome = "return it to its last intact commit" if commit else "remove it, since no commit of it is intact"
    hint = f"To {outcome}, run: {_format_rm_command(obsolete_paths)} && {update_command}"
    return Error("damaged_state", message, hint)


def _read_reflog(repo: Repo, ref: str) -> list[str]:
    """Return the ref's commits, newest first. `git reflog` refuses a broken ref, so this reads the file."""
    with suppress(OSError):
        rows = (repo.common_dir / "logs" / ref).read_text(errors="replace").splitlines()
        return [fields[1] for row in reversed(rows) if len(fields := row.split(" ")) > 2]
    return []


def _is_intact(repo: Repo, commit: str) -> bool:
    excluded = ["^HEAD"] if repo.resolve_commit("HEAD") else []  # which limits the walk to the plan's own commits
    listing = repo.git.run_command("rev-list", "--objects", "--no-object-names", commit, *excluded, "--", ok_codes=None)
    if listing.returncode:
        return False
    result = repo.git.run_command("cat-file", "--batch-check", input=listing.stdout, ok_codes=None)
    return b" missing" not in result.stdout


def _check_state_files(repo: Repo) -> Iterator[tuple[str, Error]]:
    for path in [*repo.local_dir.glob("*.json"), *repo.local_dir.glob("plans/*/*.json")]:
        try:
            if path.parent == repo.local_dir:
                files.read_json(path, {}, f"Delete it: {_format_rm_command([path])}")
            else:
                read_state_file(path)
        except Error as error:
            yield str(path), error


def _check_slots(repo: Repo) -> Iterator[tuple[str, Error]]:
    for slot in pool.iter_idle_slots(repo.state_dir):
        try:
            recover_slot(repo, slot)
        except (Error, OSError) as error:
            message = f"The changes of an interrupted command in {slot.path / 'tree'} cannot be committed: {error}"
            hint = f"Copy what you need from there, then run: {_format_rm_command([slot.unsaved_marker])}"
            yield str(slot.path), Error("damaged_state", message, hint)


def _format_rm_command(paths: list[Path]) -> str:
    return shlex.join(["rm", "-f", *map(str, paths)])
