"""The result of merging a plan into the current tip of its target."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cleveragents.core.constants import BRANCH_PREFIX
from cleveragents.core.errors import EXIT_WAITING, Error, NoTargetError, PlanCommand
from cleveragents.git.checkouts import find_checkout
from cleveragents.git.fast_forward import LocalChanges, require_safe_checkout
from cleveragents.git.history import find_transient_large_blobs
from cleveragents.git.merge import TreeMerge, merge_trees
from cleveragents.git.objects import get_code_tree
from cleveragents.git.process import Git
from cleveragents.git.snapshot import get_staged_tree, hash_files
from cleveragents.git.uncommitted import commit_uncommitted_work
from cleveragents.plans import changeset
from cleveragents.plans.plan import Plan
from cleveragents.plans.store.plan_store import PlanStore


@dataclass(frozen=True)
class MergeCandidate:
    plan: Plan
    target: str
    tip: str
    tree: str | None = None  # merged instead of the plan's last commit
    outdated_tip: str | None = None  # the target's current tip, if the apply also fast-forwards it to `tip`

    @staticmethod
    def from_plan(plan: Plan, into: str | None = None, tree: str | None = None) -> MergeCandidate:
        target = into or plan.record.target or plan.repo.get_current_branch()
        if not target or target == plan.branch:
            detached_message = "The plan began on a detached HEAD, so it has no target."
            message = "That is the plan's own branch." if target else detached_message
            raise NoTargetError(message, t"Name one: {PlanCommand('apply', '--into BRANCH')}")
        if not into and target.startswith(BRANCH_PREFIX):
            target_plan = PlanStore(plan.repo).find_target_plan(target)
            if target_plan and not target_plan.is_open:
                message = f"Its target is the branch of plan {target_plan.name}, which is {target_plan.state}."
                hint = t"To apply only this plan's changes: {PlanCommand('apply', '--into BRANCH')}"
                raise NoTargetError(message, hint)
        if not (tip := plan.repo.get_branch_tip(target)):
            hint = t"Name a local branch: {PlanCommand('apply', '--into BRANCH')}"
            raise NoTargetError(f"There is no branch named {target}.", hint)
        return MergeCandidate(plan, target, tip, tree)

    def include_remote_commits(self) -> MergeCandidate:
        """Return this merge on top of the commits that a reviewer merged into the plan from the remote's target.

        Raise `target_behind` if the target cannot be fast-forwarded to them in the same step.
        """
        plan, record = self.plan, self.plan.record
        own_tip = changeset.get_target_tip(plan)
        if not own_tip or not (commits := changeset.find_remote_target_commits(plan, own_tip)):
            return self
        is_fast_forward = len(commits) == 1 and plan.repo.is_ancestor(self.tip, commits[0])
        if is_fast_forward and self.target == record.target and not record.dirty and not record.adopted:
            return replace(self, tip=commits[0], outdated_tip=self.tip)
        message = f"The plan contains commit {commits[0][:10]} of the remote's {record.target}, which yours lacks."
        raise Error("target_behind", message, f"Run `git pull` on {record.target}, then apply again.", EXIT_WAITING)

    @property
    def current_tip(self) -> str:
        return self.outdated_tip or self.tip

    @cached_property
    def checkout(self) -> Path | None:
        return find_checkout(self.plan.repo, self.target)

    @cached_property
    def incoming_commit(self) -> str:
        """The target's side of the merge. For a plan started with --dirty, it is a snapshot of the checkout."""
        if self.plan.record.dirty and self.checkout:
            return commit_uncommitted_work(Git(self.checkout), self.plan.repo, self.tip)[0]
        return self.tip

    @cached_property
    def working_merge(self) -> TreeMerge:
        """The merge that the user's checkout will contain. The checks run on its tree."""
        return changeset.merge_plan_into(self.plan, self.incoming_commit, self.target, self.tree)

    @cached_property
    def commit_merge(self) -> TreeMerge:
        """The merge to commit, which excludes the user's uncommitted changes."""
        if self.incoming_commit == self.tip:
            return self.working_merge
        return changeset.merge_plan_into(self.plan, self.tip, self.target, self.tree)

    @cached_property
    def fork(self) -> changeset.ForkPoint:
        return changeset.find_fork_point(self.plan, self.tip)

    @property
    def has_target_moved(self) -> bool:
        return self.plan.get_code_tree(self.incoming_commit) != self.plan.get_code_tree(self.fork.commit)

    @property
    def must_squash(self) -> bool:
        """Whether a merge commit would add history that is not the plan's, such as a snapshot of uncommitted work."""
        plan = self.plan
        return not self.fork.is_shared or not plan.repo.is_ancestor(changeset.find_start_commit(plan), self.tip)

    @cached_property
    def transient_large_blobs(self) -> dict[str, int]:
        """The large files that are only in the plan's history, which a merge commit would add to the target's."""
        return find_transient_large_blobs(self.plan.repo, self.plan.head, [self.tip], self.plan.get_code_tree())

    @cached_property
    def checkout_update(self) -> LocalChanges | None:
        """The update that preserves the user's uncommitted changes in the files that the plan also changes."""
        repo, objects = self.plan.repo, self.plan.repo.objects
        if not self.plan.record.dirty or not self.checkout:
            return None
        committed, on_disk = objects.get_tree_id(self.tip), objects.get_tree_id(self.incoming_commit)
        staged = get_staged_tree(Git(self.checkout), objects, committed)
        index = merge_trees(repo, committed, staged, self.commit_merge.tree)
        if conflicts := self.commit_merge.conflict_kinds or index.conflict_kinds:
            message = f"The plan's changes overlap with your uncommitted ones in: {', '.join(conflicts)}"
            hint = "Nothing was changed. Commit your own changes to those files, then apply again."
            raise Error("checkout_in_the_way", message, hint, EXIT_WAITING)
        user_paths = {item.path for tree in (on_disk, staged) for item in objects.diff_trees(committed, tree)}
        tree_pairs = ((committed, self.commit_merge.tree), (on_disk, self.working_merge.tree))
        plan_paths = {item.path for pair in tree_pairs for item in objects.diff_trees(*pair)}
        paths = sorted(user_paths & plan_paths - {self.plan.record_path})
        return LocalChanges(paths, on_disk, self.working_merge.tree, staged, index.tree) if paths else None

    def list_objects(self) -> list[str]:
        """Return the commits and trees that this merge consists of, and that no branch reaches."""
        merged_tree = self.working_merge.tree
        trees = [merged_tree, self.commit_merge.tree, get_code_tree(self.plan.repo.objects, merged_tree)]
        if self.checkout_update:
            trees += [self.checkout_update.index_before, self.checkout_update.index_after]
        return trees if self.incoming_commit == self.tip else [self.incoming_commit, *trees]

    def require_safe_checkout(self, checkout: Path) -> None:
        """Raise if applying this merge would overwrite local changes in `checkout`."""
        repo, tree = self.plan.repo, self.plan.write_record_tree(self.commit_merge.tree, self.plan.record)
        old_tree = repo.objects.get_tree_id(self.current_tip)
        require_safe_checkout(repo, checkout, old_tree, tree, self.build_checkout_update(tree))

    def build_checkout_update(self, tree: str) -> LocalChanges | None:
        """Return `checkout_update`, extended so that the record in `tree` replaces an unchanged adopted draft."""
        path, objects, adopted = self.plan.record_path, self.plan.repo.objects, self.plan.record.adopted
        if not adopted or not self.checkout:
            return self.checkout_update
        git, committed = Git(self.checkout), objects.get_tree_id(self.tip)
        staged = get_staged_tree(git, objects, committed)
        draft, old_entry = hash_files(git, objects, committed, [path])[path], objects.get_entry(committed, path)
        is_adopted_draft = draft and draft != old_entry and draft.id == adopted.blob
        if not is_adopted_draft or objects.get_entry(staged, path) not in (old_entry, draft):
            return self.checkout_update
        update = self.checkout_update or LocalChanges([], committed, tree, staged, tree)
        record_edit = {path: objects.get_entry(tree, path)}
        files_before = objects.edit_tree(update.files_before, {path: draft})
        files_after = objects.edit_tree(update.files_after, record_edit)
        index_after = objects.edit_tree(update.index_after, record_edit)
        return LocalChanges([*update.paths, path], files_before, files_after, staged, index_after)
