"""Importing what others pushed to a published branch: new commits, a merge of the target, or a rebase."""

from dataclasses import dataclass

from cleveragents.core.errors import EXIT_WAITING, ConflictError, Error, PlanCommand
from cleveragents.git.merge import merge_trees
from cleveragents.git.repo import format_commit_message
from cleveragents.plans import changeset
from cleveragents.plans.plan import Plan
from cleveragents.services.pull_requests.remote_target import RemoteTarget
from cleveragents.services.pull_requests.rewrite import replace_head


@dataclass(frozen=True)
class CommitImporter:
    plan: Plan
    target: RemoteTarget
    remote_branch: str  # such as origin/topic
    tip: str  # of that branch
    previous_tip: str | None  # its tip at this clone's last push or import

    def import_commits(self, is_own_branch: bool) -> None:
        """Add the changes of `tip` to the plan's branch. Raise `branch_moved` if another clone ran the plan."""
        plan, repo, previous_tip = self.plan, self.plan.repo, self.previous_tip
        has_other_record = is_own_branch and plan.find_record_entry(self.tip) != plan.find_record_entry(plan.head)
        if has_other_record and self._rebase_if_unchanged():
            message = f"Plan {plan.name} was resumed in another clone, and its commits have now been fetched."
            raise Error("branch_moved", message, t"See {PlanCommand('status')}.", EXIT_WAITING)
        if repo.is_ancestor(plan.head, self.tip):
            plan.append_commit(plan.head, self.tip)
        elif not previous_tip:
            base = repo.find_merge_base(self.tip, plan.head) or plan.record.base
            self._commit_merge(repo.objects.get_tree_id(base), [self.tip])
        elif not repo.is_ancestor(previous_tip, plan.head):
            self._import_into_squashed(previous_tip)
        elif repo.is_ancestor(previous_tip, self.tip):
            self._commit_merge(repo.objects.get_tree_id(previous_tip), [self.tip])
        else:
            self._replay_local_commits(previous_tip)

    def _rebase_if_unchanged(self) -> bool:
        """Make the branch an ancestor of `tip`, which the next command fast-forwards to, unless it has new work."""
        plan, repo, get_tree_id = self.plan, self.plan.repo, self.plan.repo.objects.get_tree_id
        if repo.is_ancestor(plan.head, self.tip):
            return True
        if not self.previous_tip or get_tree_id(self.previous_tip) != get_tree_id(plan.head):
            return False
        for commit in repo.git("rev-list", "--first-parent", self.tip, f"^{plan.head}").split():
            if plan.find_record_entry(commit) == plan.find_record_entry(plan.head):
                replace_head(plan, commit)
                return True
        return False

    def _import_into_squashed(self, previous_tip: str) -> None:
        """Merge into a plan whose own commits the published branch lacks."""
        plan, repo, get_tree_id = self.plan, self.plan.repo, self.plan.repo.objects.get_tree_id
        old_bases, new_bases = self.target.find_bases(previous_tip), self.target.find_bases(self.tip)
        if not old_bases or not new_bases:
            self._commit_merge(get_tree_id(previous_tip), [self.tip])
            return
        plan_base = changeset.find_fork_point(plan, changeset.get_target_tip(plan) or self.target.tip).commit
        if repo.is_ancestor(old_bases[0], plan_base) and not self.target.list_unpushed(plan_base):
            self._commit_merge(get_tree_id(previous_tip), [self.tip] if new_bases == old_bases else new_bases)
        else:
            # The published commit has another base than the plan, so the target's commits stay out of the plan.
            rebased = merge_trees(repo, get_tree_id(old_bases[0]), get_tree_id(new_bases[0]), get_tree_id(previous_tip))
            self._commit_merge(rebased.tree, [])

    def _replay_local_commits(self, previous_tip: str) -> None:
        """Adopt a branch that was rebased or amended, and replay the unpublished commits on it."""
        plan, repo, objects = self.plan, self.plan.repo, self.plan.repo.objects
        head = self.tip
        for commit in repo.git("rev-list", "--first-parent", "--reverse", plan.head, f"^{previous_tip}").split():
            parent, *merged_commits = objects.get_parents(commit)
            tree = self._merge_trees(objects.get_tree_id(parent), head, commit, record_source=commit)
            # A merged subplan has the old history too, so only merges of the target keep their other parent.
            parents = [head, *(other for other in merged_commits if not plan.find_record_entry(other))]
            head = repo.create_commit(tree, parents, objects.get_message(commit))
        if plan.find_record_entry(head) != plan.find_record_entry(plan.head):
            head = plan.create_record_commit(head, plan.record, "Restore the plan file")
        replace_head(plan, head)

    def _commit_merge(self, base_tree: str, other_parents: list[str]) -> None:
        plan = self.plan
        tree = self._merge_trees(base_tree, plan.head, self.tip, record_source=plan.head)
        message = format_commit_message("Merge the reviewers' commits", {"Plan": plan.record.id})
        plan.append_commit(plan.head, plan.repo.create_commit(tree, [plan.head, *other_parents], message))

    def _merge_trees(self, base_tree: str, ours: str, theirs: str, record_source: str) -> str:
        """Return the merged tree of two commits, with the plan file of the commit `record_source`."""
        plan, objects = self.plan, self.plan.repo.objects
        record = {plan.record_path: plan.find_record_entry(record_source)}
        trees = base_tree, objects.get_tree_id(ours), objects.get_tree_id(theirs)
        base_tree, our_tree, their_tree = (objects.edit_tree(tree, record) for tree in trees)
        merge = merge_trees(plan.repo, base_tree, our_tree, their_tree)
        if merge.conflicts:
            message = f"Commits on {self.remote_branch} conflict with the plan in: {', '.join(merge.conflict_kinds)}"
            hint = t"Merge that branch, or rebase onto it, in {PlanCommand('path')}. Then try again."
            raise ConflictError(message, hint)
        return merge.tree
