"""Removing a plan from a remote's queue, by pushing a commit that changes the state in its record."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from cleveragents.core.errors import EXIT_WAITING, Error, PlanCommand, PushRejectedError, RemoteError
from cleveragents.git.forge.remote import fetch_branch, run_remote_command, select_remotes
from cleveragents.git.repo import format_commit_message
from cleveragents.plans.plan import Plan
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.pull_requests.state import load_state, update_state

MAX_PUSH_ATTEMPTS = 3


@dataclass(frozen=True)
class RemoteCopy:
    plan: Plan
    remote: str
    was_queued: bool  # when this clone last pushed or fetched it

    def withdraw_plan(self, state: Literal["cancelled", "paused"], reason: str) -> str | None:
        """Give the queued copy this `state`, which voids a worker's lease. Return a message if the remote changed."""
        try:
            for _ in range(MAX_PUSH_ATTEMPTS - 1):
                with suppress(PushRejectedError):  # a worker may have pushed its result since the fetch
                    return self._push_state(state, reason)
            return self._push_state(state, reason)
        except RemoteError as error:
            if not self.was_queued:
                return f"Could not check whether the plan is queued on {self.remote}. {error.message}"
            message = f"Plan {self.plan.name} is still queued on {self.remote}, so a worker may run it. {error.message}"
            hint = f"Nothing was changed. Run the command again when you can push to {self.remote}."
            raise Error(error.code, message, hint) from None

    def _push_state(self, state: Literal["cancelled", "paused"], reason: str) -> str | None:
        plan, repo = self.plan, self.plan.repo
        if not (tip := fetch_branch(repo, self.remote, plan.branch)):
            return None
        remote_plan = PlanStore(repo).load_plan_at(plan.name, tip)
        if state == "paused" and tip != plan.head and repo.is_ancestor(plan.head, tip):
            message = f"Plan {plan.name} has new commits on {self.remote}, which have now been fetched."
            raise Error("branch_moved", message, t"See {PlanCommand('status')}.", EXIT_WAITING)
        # Cancelling a result that has just arrived stops its worker from opening the pull request.
        is_late_cancel = state == "cancelled" and self.was_queued and remote_plan.is_open
        if remote_plan.state != "queued" and not is_late_cancel:
            return None
        record = remote_plan.record.copy_with_changes(processing_state=state, reason=reason, conflict=None)
        commit = remote_plan.create_record_commit(tip, record, "Withdraw from the queue")
        refspec = f"{commit}:refs/heads/{plan.branch}"
        run_remote_command(repo, "push", "--quiet", "--no-follow-tags", self.remote, refspec, run_hooks=False)
        if state == "paused" and repo.is_ancestor(tip, plan.head):
            # With this commit in its history, the local branch can be pushed again without force.
            message = format_commit_message(f"Merge the withdrawal from {self.remote}", {"Plan": record.id})
            merge_commit = repo.create_commit(repo.objects.get_tree_id(plan.head), [plan.head, commit], message)
            plan.append_commit(plan.head, merge_commit)
            update_state(plan, commit=commit)
        if remote_plan.state == "queued":
            return f"Withdrew the plan from the queue on {self.remote}."
        return f"Cancelled the plan on {self.remote}. A worker had already run it; close its pull request, if any."


def find_remote_copies(plan: Plan) -> list[RemoteCopy]:
    """Return the copies of the plan's branch that this clone has pushed or fetched."""
    repo, state = plan.repo, load_state(plan)
    refs = repo.list_refs(f"refs/remotes/*/{plan.branch}")
    tips = {ref.removeprefix("refs/remotes/").removesuffix(f"/{plan.branch}"): tip for ref, tip in refs.items()}
    # A single-branch clone gets no remote-tracking ref from its own push.
    if not tips and state.commit and state.habits.branch in ("", plan.branch) and repo.resolve_commit(state.commit):
        with suppress(Error):  # the remote was removed
            tips[state.habits.remote or select_remotes(repo, plan.record.target or "")[0].name] = state.commit
    store = PlanStore(repo)
    tips = {remote: tip for remote, tip in tips.items() if f"remote.{remote}.url" in repo.config}
    states = {remote: store.load_plan_at(plan.name, tip).state for remote, tip in tips.items()}
    return [RemoteCopy(plan, remote, was_queued=states[remote] == "queued") for remote in tips]
