"""In any order of user edits and plan commands, uncommitted changes are preserved and no plan changes are lost."""

import itertools

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.cli_driver import write_file
from support.fixtures import forked_project  # noqa: F401

FILE_NAMES = ["a.txt", "b.txt", "c.txt", "sub/d.txt", "sub/e.txt"]
file_names, plan_indexes = st.sampled_from(FILE_NAMES), st.integers(0, 3)
with_plans = precondition(lambda machine: machine.plans)


class PlanStateMachine(RuleBasedStateMachine):
    """Each edit writes unique content, so that its blob id identifies it."""

    def __init__(self, project, outcomes):
        super().__init__()
        self.project, self.outcomes = project, outcomes
        self.texts = (f"text {number}\n" for number in itertools.count())
        self.plans = []  # Plans that still have a branch.
        self.plan_blobs = set()  # Blobs that the agent or the user wrote in a plan.
        self.uncommitted_blobs = set()  # Blobs that the user wrote in the checkout and has not committed.

    def hash_text(self, text):
        self.project.write_files({".git/text": text})
        return self.project.run_git("hash-object", ".git/text")

    def get_plan(self, index):
        return self.plans[-1 - index % len(self.plans)]

    def run_preserving_checkout(self, *args):
        snapshot_before = self.project.snapshot_checkout()
        result = self.project.run_json(*args, exit_code=None)
        assert self.project.snapshot_checkout() == snapshot_before
        assert result.get("error", {}).get("code") in (None, "plan_closed", "conflict"), result
        return result

    @rule(name=file_names, operation=st.sampled_from(["edit", "stage", "commit"]))
    def edit_checkout(self, name, operation):
        self.project.write_files({name: (text := next(self.texts))})
        self.uncommitted_blobs.add(self.hash_text(text))
        if operation != "edit":
            self.project.run_git("add", name)
        if operation == "commit":
            self.project.run_git("commit", "--message", "By the user")
            self.uncommitted_blobs -= {entry.split()[2] for entry in self.project.read_code_tree().values()}

    @initialize(name=file_names)
    def run_first_plan(self, name):
        self.run_plan(name, dirty=False)

    @rule(name=file_names, dirty=st.booleans())
    def run_plan(self, name, dirty):
        snapshot_before, text = self.project.snapshot_checkout(), next(self.texts)
        self.plans.append(self.project.run_plan(write_file(name, text), args=["--dirty"] if dirty else []))
        self.plan_blobs.add(self.hash_text(text))
        assert self.project.snapshot_checkout() == snapshot_before

    @with_plans
    @rule(index=plan_indexes, name=file_names)
    def edit_plan_worktree(self, index, name):
        worktree = self.project.open_worktree(self.get_plan(index))
        if not worktree.list_dirty_paths():  # Overwriting an uncommitted edit would lose its blob.
            worktree.write_files({name: (text := next(self.texts))})
            self.plan_blobs.add(self.hash_text(text))

    @with_plans
    @rule(
        index=plan_indexes, options=st.sampled_from([(), ("--squash",), ("--resolve", "ours"), ("--resolve", "theirs")])
    )
    def apply_plan(self, index, options):
        project = self.project
        snapshot_before, dirty_paths, diffs = project.snapshot_checkout(), project.list_dirty_paths(), self.get_diffs()
        result = project.apply_plan(self.get_plan(index), *options, exit_code=None)
        self.outcomes.add(outcome := result.get("error", {}).get("code", "applied"))
        assert outcome in ("applied", "conflict", "checkout_in_the_way", "plan_closed", "empty_changeset"), result
        assert project.snapshot_checkout() == snapshot_before or outcome == "applied"
        assert (project.list_dirty_paths(), self.get_diffs()) == (dirty_paths, diffs)
        assert all(project.snapshot_checkout()[0][row[3:]] == snapshot_before[0][row[3:]] for row in dirty_paths)

    def get_diffs(self):
        return self.project.run_git("diff"), self.project.run_git("diff", "--cached")

    @with_plans
    @rule(index=plan_indexes)
    def cancel_plan(self, index):
        self.run_preserving_checkout("plan", "cancel", self.get_plan(index)["id"])

    @with_plans
    @rule(force=st.sampled_from([False, False, True]))
    def run_gc(self, force):
        result = self.run_preserving_checkout("gc", *(["--force"] if force else []))
        removed = {item["name"] for item in result["removed"]}
        self.plans = [plan for plan in self.plans if plan["branch"] not in removed]

    @invariant()
    def assert_blobs_preserved(self):
        project = self.project
        reachable_blobs = project.run_git("rev-list", "--objects", "--no-object-names", "--all").split()
        for row in project.run_git("worktree", "list", "--porcelain").split("\nworktree ")[1:]:
            worktree = project.with_root(row.split("\n")[0])
            reachable_blobs += worktree.run_git(
                "hash-object", *(name for name in FILE_NAMES if (worktree.root / name).exists())
            ).split()
        assert self.plan_blobs <= set(reachable_blobs)
        assert self.uncommitted_blobs.isdisjoint(
            project.run_git("rev-list", "--objects", "--no-object-names", "main").split()
        )

    def teardown(self):
        self.project.run_fsck()


def test_interleaved_commands_preserve_checkout_and_plan_changes(project, tmp_path):
    project.commit_files(dict.fromkeys(FILE_NAMES[:3], "first\n"))
    copies, outcomes = (project.copy_to(tmp_path / str(number)) for number in itertools.count()), set()
    options = settings(
        max_examples=12,
        stateful_step_count=25,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: PlanStateMachine(next(copies), outcomes), settings=options)
    assert {"applied", "conflict", "checkout_in_the_way"} <= outcomes
