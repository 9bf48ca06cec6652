"""A plan's target branch on the remote, which determines the commits that a push of the plan would add."""

from dataclasses import dataclass
from typing import Self

from cleveragents.core.errors import EXIT_WAITING, Error
from cleveragents.git.forge.remote import fetch_branch, run_remote_command
from cleveragents.git.repo import Repo, format_single_line
from cleveragents.plans.plan import Plan

MAX_LISTED_COMMITS = 10


@dataclass(frozen=True)
class RemoteTarget:
    repo: Repo
    remote: str
    branch: str
    tip: str | None  # None if the remote has no such branch
    published_commits: list[str]  # the tip, or without one, the tips of all the remote's branches

    @classmethod
    def fetch_target(cls, repo: Repo, remote: str, branch: str) -> Self:
        if tip := fetch_branch(repo, remote, branch):
            return cls(repo, remote, branch, tip, [tip])
        refspec = f"+refs/heads/*:refs/remotes/{remote}/*"
        tips = [row.split()[0] for row in run_remote_command(repo, "ls-remote", "--heads", remote).splitlines()]
        if tips:
            run_remote_command(repo, "fetch", "--quiet", "--no-tags", "--no-write-fetch-head", remote, refspec)
        return cls(repo, remote, branch, None, tips)

    @property
    def name(self) -> str:
        return f"{self.remote}/{self.branch}"

    def find_bases(self, *commits: str | None) -> list[str]:
        """Return the newest commits of the remote's target that are in the history of any of `commits`."""
        if not self.tip:
            return []
        return self.repo.git("merge-base", "--all", self.tip, *filter(None, commits), ok_codes=(0, 1)).split()

    def list_unpushed(self, head: str, *excluded_commits: str | None) -> list[str]:
        """Return the commits of `head` that are neither published nor in `excluded_commits`, newest first."""
        exclusions = [f"^{commit}" for commit in (*self.published_commits, *excluded_commits) if commit]
        revisions = "\n".join([head, *exclusions, ""]).encode()
        return self.repo.git("rev-list", "--ignore-missing", "--stdin", input=revisions).split()

    def find_foreign_commits(self, plan: Plan, branch_tip: str | None) -> list[str]:
        """Return the commits that are not the plan's own and that a push onto `branch_tip` would publish."""
        own_commits = set(self.list_unpushed(plan.head, branch_tip, self.repo.get_branch_tip(self.branch)))
        unpushed_commits = self.list_unpushed(plan.head, branch_tip)
        return [commit for commit in unpushed_commits if not (commit in own_commits and plan.find_record_entry(commit))]

    def create_unpushed_error(self, commits: list[str], alternative: str = "") -> Error:
        subjects = {commit: self.repo.objects.get_message(commit).partition("\n")[0] for commit in commits}
        lines = [f"{commit[:10]} {format_single_line(subjects[commit])}" for commit in commits[:MAX_LISTED_COMMITS]]
        if len(commits) > MAX_LISTED_COMMITS:
            lines.append(f"and {len(commits) - MAX_LISTED_COMMITS} more")
        message = "\n  ".join([f"The plan is based on commits that are not on {self.name}:", *lines])
        hint = f"Nothing was pushed. Push them with `git push {self.remote} {self.branch}`, then publish again."
        return Error("unpushed_commits", message, f"{hint} {alternative}".strip(), EXIT_WAITING)
