"""A plan: its record and the branch that stores it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cleveragents.core import files
from cleveragents.core.constants import BRANCH_PREFIX, PLANS_DIR, get_short_id
from cleveragents.core.errors import EXIT_WAITING, Error, PlanCommand
from cleveragents.git.fast_forward import fast_forward_branch
from cleveragents.git.merge import merge_trees
from cleveragents.git.objects import FILE_MODE, TreeEntry, get_code_tree
from cleveragents.git.repo import RefMovedError, Repo, format_commit_message
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.record import PlanRecord, cache_record


def get_record_path(name: str) -> str:
    return f"{PLANS_DIR}/{name}.yaml"


def find_plan_name(repo: Repo, commit: str, plan_id: str) -> str | None:
    """Return the name of the plan `plan_id`, if `commit` contains its record."""
    directory = repo.objects.get_entry(repo.objects.get_tree_id(commit), PLANS_DIR)
    suffix = f"-{get_short_id(plan_id)}.yaml"
    entries = repo.objects.iter_entries(directory.id) if directory else ()
    return next((name.removesuffix(".yaml") for name, _ in entries if name.endswith(suffix)), None)


@dataclass
class Plan:
    repo: Repo
    name: str  # <slug>-<short id>
    record: PlanRecord  # includes derived state, such as `applied`, so it can differ from the file
    tip: str | None  # None if the branch is deleted and the record exists only in history
    is_fetched: bool = False  # `tip` is a remote's, and the local branch is missing or behind

    @property
    def branch(self) -> str:
        return BRANCH_PREFIX + self.name

    @property
    def record_path(self) -> str:
        return self.record.adopted.file if self.record.adopted else get_record_path(self.name)

    @property
    def short_id(self) -> str:
        return get_short_id(self.record.id)

    @property
    def state(self) -> str:
        return self.record.processing_state

    @property
    def is_open(self) -> bool:
        return self.state not in ("applied", "cancelled")

    @property
    def local_dir(self) -> Path:
        """The directory of the plan's machine-local state: its journal, lock, attachments and options."""
        return self.repo.local_dir / "plans" / self.record.id

    @property
    def is_running(self) -> bool:
        return is_plan_locked(self.local_dir)

    @property
    def head(self) -> str:
        if not self.tip:
            message = f"Plan {self.name} is {self.state}, and its branch no longer exists."
            raise Error("no_branch", message, "Start a new plan with `cleveragents run`.")
        return self.tip

    def fast_forward_branch(self) -> None:
        """Fast-forward the local branch to the fetched tip, creating the branch if necessary."""
        if not self.tip or not self.is_fetched or not self.is_open:
            return
        if not (local_tip := self.repo.get_branch_tip(self.branch)):
            self.repo.update_ref(f"refs/heads/{self.branch}", self.tip, None)
        else:
            if self.find_record_entry(local_tip) != self.find_record_entry(self.tip):
                Journal(self.local_dir).archive_file(local_tip[:8])
            fast_forward_branch(self.repo, self.branch, local_tip, self.tip)
        state_path = self.local_dir / "published.json"
        publish_state = files.read_json(state_path, {}, "Delete it, and run the command again.")
        files.write_atomically(state_path, json.dumps(publish_state | {"commit": self.tip}).encode(), is_durable=True)
        self.is_fetched = False

    def require_open(self) -> None:
        if not self.is_open:
            branch_note = f" Its commits are on {self.branch}." if self.tip and self.state == "cancelled" else ""
            hint = f"Start a new one with `cleveragents run`.{branch_note}"
            state = "reverted" if self.record.reverted else self.state
            raise Error("plan_closed", f"Plan {self.name} is {state}.", hint)

    def get_code_tree(self, commit: str | None = None) -> str:
        return get_code_tree(self.repo.objects, self.repo.objects.get_tree_id(commit or self.head))

    def write_record_tree(self, tree: str, record: PlanRecord) -> str:
        objects, previous_text = self.repo.objects, ""
        if record.adopted:
            entry = self.find_record_entry(self.tip) if self.tip else objects.get_entry(tree, self.record_path)
            blob_id = entry.id if entry and (self.tip or record.reverted) else record.adopted.blob
            previous_text = objects.read_object(blob_id).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
        blob_id = objects.write_object(record.render_yaml(previous_text))
        return objects.edit_tree(tree, {self.record_path: TreeEntry(FILE_MODE, blob_id)})

    def find_record_entry(self, commit: str) -> TreeEntry | None:
        """Return the tree entry of the plan's record in `commit`. The user's draft of an adopted file is ignored."""
        entry = self.repo.objects.get_entry(self.repo.objects.get_tree_id(commit), self.record_path)
        if entry and self.record.adopted and self.record.id.encode() not in self.repo.objects.read_object(entry.id):
            return None
        return entry

    def create_record_commit(self, parent: str, record: PlanRecord, subject: str) -> str:
        """Commit `record` on top of `parent` and return the commit, or `parent` if the record is unchanged."""
        parent_tree = self.repo.objects.get_tree_id(parent)
        tree = self.write_record_tree(parent_tree, record)
        trailers = {"Plan": record.id, "State": f"{record.phase}/{record.processing_state}"}
        message = format_commit_message(subject, trailers)
        return parent if tree == parent_tree else self.repo.create_commit(tree, [parent], message)

    def save_record(self, subject: str, **changes: Any) -> None:
        record = self.record.copy_with_changes(**changes)
        self.append_commit(self.head, commit := self.create_record_commit(self.head, record, subject))
        self.record = record
        if self.state != "processing" and not record.adopted and (entry := self.find_record_entry(commit)):
            cache_record(self.repo, entry.id, record.dump_fields())

    def append_commit(self, old_commit: str, new_commit: str) -> str:
        """Move the branch from `old_commit` to its child `new_commit`, rebasing that onto any concurrent commits."""
        repo, objects = self.repo, self.repo.objects
        while new_commit != old_commit:
            try:
                fast_forward_branch(repo, self.branch, old_commit, new_commit)
                break
            except RefMovedError:
                tip = repo.get_branch_tip(self.branch)
                get_tree = objects.get_tree_id
                merge = merge_trees(repo, get_tree(old_commit), get_tree(tip), get_tree(new_commit)) if tip else None
                if not tip or not merge or merge.conflicts or len(objects.get_parents(new_commit)) > 1:
                    self.tip = tip
                    rescue_ref = self.create_rescue_ref(new_commit)
                    message = f"{self.branch} was changed outside the plan. Its last step is kept at {rescue_ref}."
                    hint = t"{PlanCommand('execute')} resumes from the current tip of the branch."
                    raise Error("branch_moved", message, hint, EXIT_WAITING) from None
                old_commit, new_commit = tip, repo.create_commit(merge.tree, [tip], objects.get_message(new_commit))
            except Error as error:
                if error.exit_code == EXIT_WAITING and self.get_code_tree(new_commit) != self.get_code_tree(old_commit):
                    rescue_ref = self.create_rescue_ref(new_commit)
                    error.message += f"\nThe step that could not be added is kept at {rescue_ref}."
                raise
        self.tip = new_commit
        return new_commit

    def create_rescue_ref(self, commit: str, label: str = "step") -> str:
        return self.repo.create_rescue_ref(f"{self.record.id}/{label}", commit)


def is_plan_locked(local_dir: Path) -> bool:
    """Return whether a running process has locked the plan whose state is in `local_dir`."""
    if not (local_dir / "lock").exists():
        return False
    if probe := files.acquire_lock(local_dir / "lock", is_shared=True):
        probe.close()
    return not probe
