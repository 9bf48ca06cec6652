"""Publishing a plan, and importing its reviewers' comments and commits. No push is ever forced."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cleveragents.core.constants import BRANCH_PREFIX
from cleveragents.core.errors import EXIT_USAGE, ConflictError, Error, NoTargetError, PlanCommand, PushRejectedError
from cleveragents.git.forge.client import ForgeClient, detect_forge_kind, get_forge_client
from cleveragents.git.forge.remote import Remote, fetch_branch, run_remote_command, select_remotes
from cleveragents.git.forge.sanitize import GENERATED_MARKER, is_generated_comment, sanitize_markdown
from cleveragents.git.objects import get_code_tree
from cleveragents.git.repo import Repo, format_commit_message
from cleveragents.plans import changeset
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.review import PlanReview
from cleveragents.services.creation.goal import sanitize_text
from cleveragents.services.merge import apply, hooks
from cleveragents.services.merge.candidate import MergeCandidate
from cleveragents.services.plan_context import PlanContext
from cleveragents.services.pull_requests import description, rewrite, subplan_branches
from cleveragents.services.pull_requests.remote_target import RemoteTarget
from cleveragents.services.pull_requests.reviewer_commits import CommitImporter
from cleveragents.services.pull_requests.state import load_state, update_state
from cleveragents.tools.text import truncate_middle


@dataclass(frozen=True)
class PushContent:
    tree: str
    base: str  # the target's commit that `tree` is based on
    must_squash: bool


class Publisher:
    def __init__(self, context: PlanContext, **options: Any) -> None:
        self.context, self.plan, self.repo = context, context.plan, context.plan.repo
        overrides = {key: value for key, value in options.items() if value}
        self.options = load_state(self.plan).habits.model_copy(update=overrides)
        self.target = self._get_local_candidate().target
        self.remote, self.upstream = select_remotes(self.repo, self.target)
        self.remote = Remote.from_name(self.repo, self.options.remote) if self.options.remote else self.remote
        self.branch = self.options.branch or self.plan.branch
        result = self.repo.git.run_command("check-ref-format", f"refs/heads/{self.branch}", ok_codes=None)
        if self.branch == self.target or result.returncode != 0:
            message = f"A plan cannot be published as {self.branch!r}."
            raise Error("bad_usage", message, "Choose another --branch.", EXIT_USAGE)

    @cached_property
    def forge_kind(self) -> str:
        return detect_forge_kind(self.upstream, self.context.config)

    @cached_property
    def forge(self) -> ForgeClient | None:
        if self.forge_kind not in ("github", "gitea"):
            return None
        return ForgeClient(self.repo, self.upstream, self.forge_kind, self.context.config)

    @property
    def _owner(self) -> str:
        return self.remote.path.split("/")[-2:][0]

    def publish_plan(
        self, no_verify: bool = False, pull_request: bool = True, labels: list[str] = []
    ) -> dict[str, Any]:
        plan, record = self.plan, self.plan.record
        plan.require_open()
        if record.conflict:
            raise ConflictError(f"Plan {plan.name} is in a conflict.", "Resolve it first.")
        is_queued = plan.state == "queued"
        if is_queued and record.attachments:
            message = f"Attachments are never pushed, so a worker would not get: {', '.join(record.attachments)}"
            hint = t"Run it here with {PlanCommand('execute')}, or commit the files and name them in a new goal."
            raise Error("bad_usage", message, hint, EXIT_USAGE)
        if not (remote_tip := self.import_commits()):
            self._reject_second_branch()
        pull_request = pull_request and not is_queued  # a queued plan is for a worker to run, not for review
        # GitLab creates a merge request only on a push with a new commit, and a worker may have pushed them all.
        needs_merge_request = pull_request and self.forge_kind == "gitlab" and not load_state(plan).has_asked
        target = RemoteTarget.fetch_target(self.repo, self.upstream.name, self.target)
        content = self._select_content(target, remote_tip)
        if pull_request and not target.tip and self.forge_kind != "none":
            message = f"{target.remote} has no branch {self.target} to open a pull request into."
            raise NoTargetError(message, f"Run `git push {target.remote} {self.target}`, then publish again.")
        if is_queued:
            commit = self._prepare_queued_commit(content, target, remote_tip)
        else:
            commit = self._prepare_review_commit(content, target, remote_tip, no_verify, needs_merge_request)
        is_own_branch = commit == plan.head and self.branch == plan.branch
        if is_own_branch and (refspecs := subplan_branches.prepare_refspecs(plan, self.remote.name)):
            # Push the subplans separately, because GitLab opens a merge request for every branch in a push.
            self._push_refspecs(refspecs, [], no_verify)
        details = PlanReview(plan).build_details()
        template = description.read_template(self.repo.objects, self.repo.objects.get_tree_id(record.base))
        body = description.build_description(plan.record, details, template)
        is_draft = self.options.draft or plan.state != "complete"
        if commit != remote_tip:
            self._push_commit(commit, body if pull_request else None, is_draft, no_verify)
        update_state(plan, commit=commit, habits=self.options)
        if needs_merge_request:
            update_state(plan, has_asked=True)
        url = None
        if pull_request and self.forge:
            title = sanitize_markdown(record.title)
            pull = self.forge.upsert_pull_request(self._owner, self.branch, self.target, title, body, is_draft)
            url = pull["html_url"]
            if labels:
                self.forge.add_labels(pull["number"], labels)
        self.context.events.emit_note(f"Published to {self.remote.name} as {self.branch}." + (f" {url}" if url else ""))
        return {"remote": self.remote.name, "branch": self.branch, "commit": commit, "url": url}

    def publish_as_requested(self, pull_request: bool) -> None:
        """Publish as the agent requested with `create_pr` or `push`. `pull_request` forces a pull request."""
        request = self.context.agent_state.publish_request or {}
        pull_request = pull_request or request.get("pull_request", False)
        self.publish_plan(pull_request=pull_request, labels=request.get("labels", []))

    def import_commits(self) -> str | None:
        """Merge the commits that others have pushed into the plan. Return the tip of the remote branch."""
        plan, repo, previous_tip = self.plan, self.repo, load_state(self.plan).commit
        remote_tip = fetch_branch(repo, self.remote.name, self.branch)
        if not remote_tip or remote_tip == previous_tip or repo.is_ancestor(remote_tip, plan.head):
            return remote_tip
        if not plan.find_record_entry(remote_tip):
            message = f"{self.remote.name} has a branch {self.branch} that is not this plan's."
            raise PushRejectedError(message, "Choose another name with --branch.")
        target = RemoteTarget.fetch_target(repo, self.upstream.name, self.target)
        previous_tip = previous_tip and repo.resolve_commit(previous_tip)
        importer = CommitImporter(plan, target, f"{self.remote.name}/{self.branch}", remote_tip, previous_tip)
        importer.import_commits(is_own_branch=self.branch == plan.branch)
        update_state(plan, commit=remote_tip, habits=self.options)
        self.context.events.emit_note(f"Imported the new commits on {self.remote.name}/{self.branch}.")
        return remote_tip

    def import_review_comments(self) -> None:
        """Post new comments from users with write access, and CI failures, to the plan as guidance."""
        if not self.forge or not (pull := self.forge.find_pull_request(self._owner, self.branch)):
            return
        imported_ids, comments = self.plan.record.remarks, list(self.forge.iter_review_comments(pull))
        comments = [item for item in comments if item.id not in imported_ids and not is_generated_comment(item.text)]
        ignored_authors = {item.author for item in comments if item.author and not self.forge.can_write(item.author)}
        if ignored_authors:
            names = ", ".join(sorted(ignored_authors))
            self.context.events.emit_note(f"Ignored comments from {names}: no write access is confirmed.")
        if comments := [comment for comment in comments if comment.author not in ignored_authors]:
            bullets = ["From the review of the pull request:"]
            for comment in comments:
                source = f"{comment.author} says" if comment.author else "CI failed"
                # Indent continuation lines, so that a comment cannot impersonate another author.
                bullets.append("\n  ".join(f"- {source}: {truncate_middle(comment.text, 4000)}".splitlines()))
            PlanInbox(self.plan).post_guidance(sanitize_text("\n".join(bullets)))
            self.context.save_record("Take in the review", remarks=[*imported_ids, *(item.id for item in comments)])
            update_state(self.plan, owes_reply=pull["number"])

    def reply_to_review(self) -> None:
        """If a review has no reply yet, publish the plan and post its summary as the reply."""
        number = load_state(self.plan).owes_reply
        if number and self.forge:
            commit = self.publish_plan()["commit"]
            summary = sanitize_markdown(truncate_middle(self.plan.record.summary, 6000))
            self.forge.post_comment(number, f"{summary}\n\nNow at {commit}.\n\n{GENERATED_MARKER}")
            update_state(self.plan, owes_reply=None)

    def _get_local_candidate(self) -> MergeCandidate:
        """Return the plan's merge candidate, even in a clone that has fetched the plan but lacks its target branch."""
        record = self.plan.record
        if record.target and load_state(self.plan).commit and not self.repo.get_branch_tip(record.target):
            return MergeCandidate(self.plan, record.target, record.synced or record.base)
        return MergeCandidate.from_plan(self.plan)

    def _reject_second_branch(self) -> None:
        """Raise if the plan was published under another name, and this clone has no saved state that says so."""
        if self.options.branch or load_state(self.plan).commit:
            return
        prefix = f"refs/remotes/{self.remote.name}/"
        for ref, tip in self.repo.list_refs(prefix).items():
            name = ref.removeprefix(prefix)
            is_custom_name = name not in ("HEAD", self.target) and not name.startswith(BRANCH_PREFIX)
            if is_custom_name and self.plan.find_record_entry(tip):
                hint = f"Update that branch with --branch {name}, or add another with --branch {self.plan.branch}."
                raise Error("bad_usage", f"{self.remote.name} already has this plan, as {name}.", hint, EXIT_USAGE)

    def _select_content(self, target: RemoteTarget, remote_tip: str | None) -> PushContent:
        """Return what to publish so that it differs from the remote's target by the plan's changes only."""
        plan, repo, candidate = self.plan, self.repo, self._get_local_candidate()
        foreign_commits = target.find_foreign_commits(plan, remote_tip)
        bases = target.find_bases(plan.head, remote_tip)
        fork_commit = candidate.fork.commit
        has_every_base = all(repo.is_ancestor(base, fork_commit) or plan.find_record_entry(base) for base in bases)
        if not foreign_commits and has_every_base:
            must_squash = self.options.squash or bool(remote_tip and not repo.is_ancestor(remote_tip, plan.head))
            return PushContent(repo.objects.get_tree_id(plan.head), fork_commit, must_squash)
        if foreign_commits and not (self.options.squash or candidate.must_squash):
            can_squash = target.tip and plan.state != "queued"
            alternative = "Or publish only the plan's changes, with --squash." if can_squash else ""
            raise target.create_unpushed_error(foreign_commits, alternative)
        if not target.tip and (unpushed_commits := target.list_unpushed(candidate.tip)):
            raise target.create_unpushed_error(unpushed_commits)
        bases = target.find_bases(plan.head, remote_tip, candidate.tip)
        base = bases[0] if len(bases) == 1 else target.tip or candidate.tip
        fork_point = changeset.ForkPoint(fork_commit, is_shared=False)
        merge = changeset.merge_plan_into(plan, base, target.name, fork_point=fork_point)
        if merge.conflicts:
            paths = ", ".join(merge.conflict_kinds)
            hint = t"Commit and push that work, or pull and run {PlanCommand('sync')}."
            raise ConflictError(f"The plan's changes depend on work that {target.name} lacks, in: {paths}", hint)
        return PushContent(plan.write_record_tree(merge.tree, plan.record), base, must_squash=True)

    def _prepare_queued_commit(self, content: PushContent, target: RemoteTarget, remote_tip: str | None) -> str:
        """Return the tip of the plan's own branch, which a worker's result must fast-forward."""
        plan = self.plan
        is_rebased = content.tree != self.repo.objects.get_tree_id(plan.head)
        lacks_base = content.must_squash and not self.repo.is_ancestor(plan.record.base, content.base)
        if self.options.squash or self.branch != plan.branch or is_rebased or lacks_base:
            hint = "Commit and push your work, and publish the plan without --squash or --branch."
            raise Error("bad_usage", "A worker needs the plan's own branch, on a pushed base.", hint, EXIT_USAGE)
        if content.must_squash or self._has_transient_blobs(target, remote_tip):
            rewrite.squash_branch(plan, remote_tip, content.base)
        apply.reject_credentials(MergeCandidate(plan, target.name, content.base), squash=False)
        return plan.head

    def _has_transient_blobs(self, target: RemoteTarget, remote_tip: str | None) -> bool:
        has_blobs = rewrite.has_transient_blobs(self.plan, [*target.published_commits, *filter(None, [remote_tip])])
        if has_blobs:
            self.context.events.emit_note("The new commits are squashed, because they contain deleted large files.")
        return has_blobs

    def _prepare_review_commit(
        self, content: PushContent, target: RemoteTarget, remote_tip: str | None, no_verify: bool, must_be_new: bool
    ) -> str:
        """Return the commit to push. The user's hooks, signing and sign-off apply only to this last commit."""
        plan, repo, tree, base = self.plan, self.repo, content.tree, content.base
        squash = content.must_squash or self._has_transient_blobs(target, remote_tip)
        apply.reject_credentials(MergeCandidate(plan, target.name, base), squash)
        is_tree_unchanged = bool(remote_tip and repo.objects.get_tree_id(remote_tip) == tree)
        if remote_tip and is_tree_unchanged and not must_be_new:
            return remote_tip
        parents = rewrite.select_squash_parents(plan, remote_tip, base) if squash else [plan.head]
        trailers = {"Plan": plan.record.id, "Plan-File": plan.record_path}
        if self.options.signoff:
            trailers["Signed-off-by"] = repo.identities[1]
        if remote_tip:
            subject = "Publish for review" if is_tree_unchanged else "Answer the review"
        else:
            subject = plan.record.title if squash else "Publish for review"
        message = format_commit_message(sanitize_markdown(subject), trailers, sanitize_markdown(plan.record.summary))
        if not no_verify:
            hook_tree, message = hooks.run_commit_hooks(self.context, tree, [base], message, self.branch)
            if get_code_tree(repo.objects, hook_tree) != get_code_tree(repo.objects, tree):
                hint = t"Run them in {PlanCommand('path')}, or skip them with --no-verify."
                raise Error("hook_failed", "The commit hooks modified the plan's files.", hint)
        if not (squash or is_tree_unchanged or self.options.signoff or repo.is_config_enabled("commit.gpgsign")):
            return plan.head
        commit = repo.create_signed_commit(tree, parents, message)
        return commit if squash else plan.append_commit(plan.head, commit)

    def _push_commit(self, commit: str, body: str | None, is_draft: bool, no_verify: bool) -> None:
        options = []
        if body and self.forge_kind == "gitlab":
            # A push option is one line of under 64 KiB, in which GitLab reads \n as a line break.
            escaped_body = body.replace("\n", "\\n").encode()[:60_000].decode(errors="ignore")
            title = sanitize_markdown(self.plan.record.title)
            fields = ["create", "draft"] if is_draft else ["create"]
            fields += [f"target={self.target}", f"title={title}", f"description={escaped_body}"]
            options = [f"--push-option=merge_request.{field}" for field in fields]
        self._push_refspecs([f"{commit}:refs/heads/{self.branch}"], options, no_verify)

    def _push_refspecs(self, refspecs: list[str], options: list[str], no_verify: bool) -> None:
        if no_verify:
            options = [*options, "--no-verify"]
        run_remote_command(self.repo, "push", "--quiet", "--no-follow-tags", *options, self.remote.name, *refspecs)


def fetch_issue_goal(repo: Repo, number: int) -> str:
    issue = get_forge_client(repo).get_issue(number)
    return f"{issue['title']}\n\n{issue.get('body') or ''}"
