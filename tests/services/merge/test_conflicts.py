"""Each kind of merge conflict, with each resolution method."""

import shutil
from dataclasses import dataclass

import pytest
from support.cli_driver import edit_file, report_done, run_command, write_file
from support.fixtures import forked_project  # noqa: F401

TEXT = "".join(f"line {number}\n" for number in range(20))


@dataclass
class ConflictCase:
    ours: str  # The shell command that makes the user's change.
    theirs: str  # The shell command that makes the plan's change.
    resolution: str


CONFLICT_CASES = {
    "content": ConflictCase("sed -i 1s/line/ours/ text", "sed -i 1s/line/theirs/ text", "echo both > text"),
    "add/add": ConflictCase("echo ours > new", "echo theirs > new", "echo both > new"),
    "rename/rename": ConflictCase("mv text left", "mv text right", "rm right"),
    "rename/delete": ConflictCase("mv text left", "rm text", "echo both > left"),
    "rename/add": ConflictCase("mv text new", "rm text; echo theirs > new", "echo both > new"),
    "delete/modify": ConflictCase("rm text", "echo theirs >> text", "echo both > text"),
    "modify/delete": ConflictCase("echo ours >> text", "rm text", "rm text"),
    "binary": ConflictCase(r"printf '\0ours' > data", r"printf '\0theirs' > data", r"printf '\0both' > data"),
    "mode": ConflictCase("echo same > new; chmod +x new", "echo same > new", "echo both > new"),
    "link": ConflictCase("ln -s text new", "ln -s data new", "ln -sf app.py new"),
    "file/link": ConflictCase("echo ours >> text", "ln -sf data text", "rm -f text~*"),
    "file/directory": ConflictCase("echo ours > new", "mkdir new; echo theirs > new/inner", "mv new~main moved"),
    "directory/file": ConflictCase(
        "mkdir new; echo ours > new/inner", "echo theirs > new", "mv new~cleveragents_* moved"
    ),
}


def run_shell(checkout, command):
    checkout.run_git("-c", f"alias.sh=!{command}", "sh")


def build_changed_tree(project, command, root):
    """Copy `project` to `root`, commit the changes that `command` makes there, and return the resulting tree."""
    copy = project.copy_to(root)
    run_shell(copy, f"{command}; git add -A; git commit -qm Changed")
    return copy.read_code_tree()


@pytest.mark.parametrize("name", CONFLICT_CASES)
def test_apply_conflict_stays_in_plan_worktree_until_resolved(project, model, tmp_path, name):
    case = CONFLICT_CASES[name]
    project.commit_files({"text": TEXT, "data": b"\0base"})
    side_trees = {
        side: build_changed_tree(project, getattr(case, side), tmp_path / side) for side in ("ours", "theirs")
    }
    plan = project.run_plan(run_command(f"{case.theirs}; echo clean > clean"))
    clean_entry = {"clean": project.read_code_tree(plan["branch"])["clean"]}
    run_shell(project, f"{case.ours}; git add -A; git commit -qm 'What the user meant'")
    copies = {method: project.copy_to(tmp_path / f"by-{method}") for method in ("ours", "theirs", "agent")}

    before = project.snapshot_checkout()
    for _ in range(2):  # A second apply does not resolve the conflict.
        result = project.apply_plan(plan, exit_code=3)
        assert (result["error"]["code"], result["processing_state"]) == ("conflict", "conflicted")
        assert project.snapshot_checkout() == before
    worktree = project.open_worktree(plan)
    assert str(worktree.root) in result["error"]["hint"]
    assert "ours (the target's side)" in result["error"]["hint"]
    assert worktree.run_git("ls-files", "--unmerged")
    run_shell(worktree, f"{case.resolution}; git add -A")
    resolved_tree = worktree.read_code_tree(worktree.run_git("write-tree"))
    project.apply_plan(plan)
    assert project.read_code_tree() == resolved_tree
    assert project.list_dirty_paths() == worktree.list_dirty_paths() == []

    for side, expected in side_trees.items():
        copies[side].apply_plan(plan, "--resolve", side)
        assert copies[side].read_code_tree() == expected | clean_entry
    model.queue_turns(run_command(case.resolution), report_done())
    copies["agent"].apply_plan(plan, "--resolve", "agent")
    assert copies["agent"].read_code_tree() == resolved_tree
    for copy in copies.values():
        assert copy.list_dirty_paths() == []
        copy.run_fsck()


@pytest.fixture
def plan(project):
    """A plan that conflicts in the first line of `text`. Each side also has a hunk that merges cleanly."""
    project.commit_files({"text": TEXT})
    changes = [edit_file("text", "line 0", "theirs 0"), edit_file("text", "line 10", "theirs 10")]
    plan = project.run_plan(changes, goal="What the plan meant", check="! grep -q broken text")
    project.commit_files(
        {"text": TEXT.replace("line 0", "ours 0").replace("line 19", "ours 19")}, "What the user meant"
    )
    return plan


def build_merged_text(first_line):
    return TEXT.replace("line 0", first_line).replace("line 10", "theirs 10").replace("line 19", "ours 19")


@pytest.mark.parametrize("side", ["ours", "theirs"])
def test_resolve_by_side_keeps_clean_hunks_and_rescues_manual_edits(project, plan, side):
    project.apply_plan(plan, exit_code=3)
    worktree = project.open_worktree(plan)
    assert "<<<<<<< main\nours 0\n" in worktree.read_file("text")
    worktree.write_files({"text": "half done\n"})
    project.apply_plan(plan, "--resolve", side)
    assert project.read_file("text") == build_merged_text(f"{side} 0")
    assert [project.run_git("show", f"{ref}:text") for ref in project.list_rescue_refs()] == ["half done"]


def test_resolve_by_agent_sends_base_both_sides_and_both_intents(project, model, plan):
    model.queue_turns(
        report_done(),
        write_file("text", build_merged_text("broken 0")),
        report_done(),
        write_file("text", build_merged_text("both 0")),
        report_done(),
    )
    request_count = len(model.requests)
    project.apply_plan(plan, "--resolve", "agent")
    first_request, marker_request, _, check_request, _ = model.requests[request_count:]
    for part in ("<base>\nline 0", "<ours>\nours 0", "<theirs>\ntheirs 0", "the user meant", "the plan meant"):
        assert part in first_request.text
    assert "markers are still in" in marker_request.latest_input
    assert "grep -q broken" in check_request.latest_input
    assert project.read_file("text") == build_merged_text("both 0")
    assert project.run_git("log", "--all", "--oneline", "-m", "-G<<<<<<<") == ""


def test_resolve_by_agent_with_leftover_markers_applies_nothing(project, model, plan):
    model.respond = lambda request: report_done()
    before = project.snapshot_checkout()
    project.apply_plan(plan, "--resolve", "agent", "--yes", exit_code=3)
    assert project.snapshot_checkout() == before


def test_resolve_by_agent_requires_moving_the_file_that_git_renamed(project, model):
    plan = project.run_plan(write_file("new/inner", "theirs\n"))
    project.commit_files({"new": "ours\n"})
    model.queue_turns(report_done(), run_command("mv new~main moved"), report_done())
    project.apply_plan(plan, "--resolve", "agent")
    assert project.list_files("HEAD") == ["README.md", "app.py", "moved", "new/inner"]


@pytest.mark.parametrize(
    "command",
    [
        "echo more >> text",
        "git add -A",
        "git commit -qam Merged",
        "git merge --abort; git rebase main; git add -A; GIT_EDITOR=: git rebase --continue",
        "git merge --abort; git cherry-pick main; git commit -qam Picked; git merge -q -s ours main",
    ],
)
def test_apply_with_leftover_markers_is_rejected(project, plan, command):
    project.apply_plan(plan, exit_code=3)
    worktree = project.open_worktree(plan)
    run_shell(worktree, command)
    assert "<<<<<<<" in worktree.read_file("text")
    before = project.snapshot_checkout()
    assert "text" in project.apply_plan(plan, "--yes", "--no-verify", exit_code=3)["error"]["message"]
    assert project.snapshot_checkout() == before
    worktree.write_files({"text": build_merged_text("both 0")})
    project.apply_plan(plan)
    assert project.read_file("text") == build_merged_text("both 0")


def test_apply_with_intentional_markers_succeeds(project):
    example = "<<<<<<< HEAD\na\n=======\nb\n>>>>>>> side\n"
    plan = project.run_plan(write_file("example.txt", example))
    project.commit_files({"other.txt": ""})
    project.apply_plan(plan)
    assert project.read_file("example.txt") == example


@pytest.mark.parametrize("method", ["aborted", "deleted"])
def test_apply_after_discarded_conflict_recreates_it(project, plan, method):
    project.apply_plan(plan, exit_code=3)
    worktree = project.open_worktree(plan)
    if method == "aborted":
        worktree.run_git("merge", "--abort")
    else:
        shutil.rmtree(worktree.root)
    project.apply_plan(plan, exit_code=3)
    assert "<<<<<<< main" in worktree.read_file("text")


def test_apply_resolution_is_checked_and_survives_new_target_commits(project, plan):
    project.apply_plan(plan, exit_code=3)
    worktree = project.open_worktree(plan)
    worktree.write_files({"text": build_merged_text("broken 0")})
    project.commit_files({"later.txt": "later\n"})
    assert project.apply_plan(plan, exit_code=1)["error"]["code"] == "checks_failed"
    worktree.write_files({"text": build_merged_text("both 0")})
    assert worktree.run_json("plan", "apply")["processing_state"] == "applied"
    assert (project.read_file("text"), project.read_file("later.txt")) == (build_merged_text("both 0"), "later\n")


def test_apply_conflict_keeps_ignored_file_in_worktree(project, plan):
    project.write_files({".git/info/exclude": "notes\n"})
    worktree = project.open_worktree(plan)
    worktree.write_files({"notes": "mine\n"})
    project.commit_files({"notes": "the target's\n"})
    assert "notes" in project.apply_plan(plan, exit_code=3)["error"]["message"]
    assert worktree.read_file("notes") == "mine\n"


def test_cancel_with_partial_resolution_saves_a_rescue_ref(project, plan):
    project.apply_plan(plan, exit_code=3)
    project.open_worktree(plan).write_files({"text": "half done\n"})
    assert project.run_json("plan", "cancel")["processing_state"] == "cancelled"
    assert [project.run_git("show", f"{ref}:text") for ref in project.list_rescue_refs()] == ["half done"]


def test_apply_conflict_with_plan_branch_checked_out_changes_nothing(project, plan):
    project.run_git("switch", plan["branch"])
    before = project.snapshot_checkout()
    assert "git merge main" in project.apply_plan(plan, exit_code=3)["error"]["hint"]
    assert project.snapshot_checkout() == before


@pytest.mark.parametrize("method", ["hand", "ours", "agent"])
def test_sync_conflict_is_resolved_without_changing_the_target(project, model, plan, method):
    before = project.snapshot_checkout()
    assert project.run_json("plan", "sync", exit_code=3)["processing_state"] == "conflicted"
    project.open_worktree(plan).write_files({"text": build_merged_text("hand 0")})
    model.queue_turns(write_file("text", build_merged_text("agent 0")), report_done())
    synced = project.run_json("plan", "sync", *([] if method == "hand" else ["--resolve", method]))
    assert synced["processing_state"] == "complete"
    assert project.read_blob(plan, "text").decode() == build_merged_text(f"{method} 0")
    assert project.snapshot_checkout() == before
    assert project.get_status(plan)["merge"]["target_moved"] is False


def test_sync_merges_target_commits_outside_the_changeset(project):
    plan = project.run_plan(edit_file("app.py", "0", "1"), check="true")
    project.commit_files({"other.txt": "other\n"})
    synced = project.run_json("plan", "sync")
    assert "other.txt" in project.list_files(plan["branch"])
    assert ([change["path"] for change in synced["changes"]], synced["checks"][0]["stale"]) == (["app.py"], True)
    tip = project.run_git("rev-parse", plan["branch"])
    project.run_json("plan", "sync")
    assert project.run_git("rev-parse", plan["branch"]) == tip
