"""The commits that `plan publish` pushes, and the commits that reviewers add to a published branch."""

import pytest
from support.cli_driver import edit_file, report_done, run_command, submit_strategy, write_file

EDIT = edit_file("app.py", "0", "1")
LARGE_FILE_TURNS = (run_command("head -c 20000000 /dev/urandom > large.bin"), run_command("rm large.bin"), EDIT)
WORKFLOW = ".github/workflows/test.yml"


def list_objects(project, remote):
    """Return the path of each object that is reachable from a ref of `remote`."""
    return {row.partition(" ")[2] for row in project.run_git("rev-list", "--objects", "--all", cwd=remote).splitlines()}


def list_changes(project, start, end, cwd=None):
    return project.run_git("diff", "--name-only", f"{start}...{end}", "--", ":!.cleveragents", cwd=cwd).split()


def list_plan_changes(project):
    return sorted(item["path"] for item in project.run_json("plan", "status")["changes"])


def count_edits(project, revision, cwd=None):
    log = project.run_git("log", "--format=%H", "--no-merges", "--full-history", revision, "--", "app.py", cwd=cwd)
    return len(log.split()) - 1  # Exclude the commit that created the file.


@pytest.mark.parametrize("is_queued", [False, True])
def test_publish_unpushed_base_names_the_commit(project, remote, is_queued):
    commit = project.commit_files({"private.txt": "Mine\n"}, "Private work")
    if is_queued:
        project.run_cli("run", "Set the value", "--queue")
    else:
        project.run_plan(EDIT, check="true")
    assert f"{commit[:10]} Private work" in project.run_cli("plan", "publish", exit_code=3).stderr
    assert "private.txt" not in list_objects(project, remote)
    project.run_git("push", "--quiet")
    project.run_cli("plan", "publish")


@pytest.mark.parametrize(("run_options", "publish_options"), [([], ["--squash"]), (["--dirty"], [])])
def test_publish_squashed_omits_unpushed_base(project, remote, run_options, publish_options):
    project.commit_files({"private.txt": "Mine\n"})
    project.write_files({"README.md": "Uncommitted\n"})
    plan = project.run_plan(EDIT, check="true", args=run_options)
    project.run_cli("plan", "publish", *publish_options)
    assert list_changes(project, "main", plan["branch"], remote) == ["app.py"]
    assert "private.txt" not in list_objects(project, remote)


def test_publish_squashed_dependent_change_stops(project, remote):
    project.commit_files({"app.py": "VALUE = 00\n"})
    project.run_plan(edit_file("app.py", "00", "1"), check="true")
    assert "origin/main lacks, in: app.py" in project.run_cli("plan", "publish", "--squash", exit_code=3).stderr


@pytest.mark.parametrize("is_dropped", [False, True])
@pytest.mark.parametrize("options", [[], ["--squash"]])
def test_publish_after_sync_omits_unpushed_commit(project, remote, options, is_dropped):
    project.run_plan(EDIT, check="true")
    project.run_cli("plan", "publish", *options)
    project.commit_files({"private.txt": "Mine\n"}, "Private work")
    project.run_cli("plan", "sync")
    if is_dropped:
        project.run_git("reset", "--quiet", "--hard", "HEAD~")
        project.run_cli("plan", "sync")
    project.run_cli("plan", "publish", exit_code=0 if options else 3)
    assert "private.txt" not in list_objects(project, remote)


def test_publish_stale_tracking_ref_with_removed_commit_stops(project, remote):
    project.commit_files({"private.txt": "Mine\n"}, "Private work")
    project.run_git("push", "--quiet")
    project.run_git("update-ref", "refs/heads/main", "main~", cwd=remote)
    project.run_plan(EDIT, check="true")
    assert "Private work" in project.run_cli("plan", "publish", exit_code=3).stderr


def test_publish_stale_tracking_ref_with_pushed_commit_succeeds(project, remote):
    project.commit_files({"public.txt": "Shared\n"})
    project.run_git("push", "--quiet", remote, "main")
    plan = project.run_plan(EDIT, check="true", args=["--publish"])
    assert list_changes(project, "main", plan["branch"], remote) == ["app.py"]


def test_publish_from_fork_compares_with_upstream(project, remote, tmp_path):
    project.run_git("clone", "--quiet", "--bare", remote, tmp_path / "upstream.git")
    project.run_git("remote", "add", "upstream", tmp_path / "upstream.git")
    project.commit_files({"fork.txt": "Only in the fork\n"}, "Fork work")
    project.run_git("push", "--quiet", "origin", "main")
    project.run_plan(EDIT, check="true")
    assert "not on upstream/main" in project.run_cli("plan", "publish", exit_code=3).stderr


@pytest.mark.parametrize("options", [[], ["--squash"]])
def test_publish_missing_target_with_own_commit_stops(project, remote, options):
    project.run_git("switch", "--quiet", "--create", "topic")
    project.commit_files({"private.txt": "Mine\n"}, "Private work")
    project.run_plan(EDIT, check="true")
    error = project.run_json("plan", "publish", *options, exit_code=3)["error"]
    assert "Private work" in error["message"]
    assert "First commit" not in error["message"]


def test_publish_missing_target_without_own_commit_succeeds(project, remote):
    project.run_git("switch", "--quiet", "--create", "topic")
    plan = project.run_plan(EDIT, check="true", args=["--publish"])
    assert list_changes(project, "main", plan["branch"], remote) == ["app.py"]


def test_publish_after_sync_with_older_target_reverts_nothing(project, remote):
    project.commit_files({"newer.txt": "Shared\n"})
    project.run_git("push", "--quiet")
    plan = project.run_plan(EDIT, check="true")
    project.run_git("reset", "--quiet", "--hard", "HEAD~")
    project.run_cli("plan", "sync")
    project.run_cli("plan", "publish")
    assert list_plan_changes(project) == ["app.py"]
    assert list_changes(project, "main", plan["branch"], remote) == ["app.py"]


@pytest.fixture
def update_branch(clone_factory):
    """Return a function with which a reviewer adds a workflow to `main`, and merges or rebases the plan on it."""

    def update_as_reviewer(plan, operation):
        reviewer = clone_factory("reviewer")
        reviewer.commit_files({WORKFLOW: "on: push\n"}, "Add a workflow")
        reviewer.run_git("push", "--quiet")
        reviewer.run_git("switch", "--quiet", plan["branch"])
        reviewer.run_git(operation, "--quiet", "main")
        reviewer.commit_files({"review.txt": "By the reviewer\n"})
        reviewer.run_git("push", "--quiet", "--force")

    return update_as_reviewer


@pytest.mark.parametrize("has_local_commit", [False, True])
@pytest.mark.parametrize("options", [[], ["--squash"]])
@pytest.mark.parametrize("operation", ["merge", "rebase"])
def test_import_updated_branch_keeps_the_changeset(
    project, remote, update_branch, operation, options, has_local_commit
):
    plan = project.run_plan(EDIT, check="true")
    project.run_cli("plan", "publish", *options)
    update_branch(plan, operation)
    expected_paths = ["app.py", "review.txt"]
    if has_local_commit:
        project.commit_files({"tail.txt": "Local\n"}, root=project.run_json("plan", "path")["path"])
        expected_paths.append("tail.txt")
    assert project.run_json("plan", "publish")["flags"] == []
    assert list_plan_changes(project) == expected_paths
    assert list_changes(project, "main", plan["branch"], remote) == expected_paths
    assert count_edits(project, plan["branch"], remote) == 1

    project.run_cli("plan", "apply")
    assert project.list_files("main") == [WORKFLOW, "README.md", *expected_paths]
    assert count_edits(project, "main") == 1
    project.run_cli("plan", "revert")
    assert project.list_files("main") == [WORKFLOW, "README.md", "app.py"]


@pytest.mark.parametrize("operation", ["merge", "rebase"])
def test_prompt_after_updated_branch_publishes_only_plan_changes(project, remote, update_branch, model, operation):
    plan = project.run_plan(EDIT, check="true", args=["--publish"])
    update_branch(plan, operation)
    model.queue_turns(write_file("tail.txt", "More\n"), report_done())
    assert project.run_json("plan", "prompt", plan["id"], "Add more")["flags"] == []
    project.run_cli("plan", "sync")
    project.run_cli("plan", "publish")
    assert list_changes(project, "main", plan["branch"], remote) == ["app.py", "review.txt", "tail.txt"]


def test_fetch_merged_target_keeps_the_changeset(project, update_branch):
    update_branch(project.run_plan(EDIT, check="true", args=["--publish"]), "merge")
    project.run_git("fetch", "--quiet")
    assert list_plan_changes(project) == ["app.py", "review.txt"]


@pytest.mark.parametrize("operation", ["merge", "rebase"])
def test_import_updated_branch_of_dirty_plan_keeps_the_changeset(project, remote, update_branch, operation):
    project.write_files({"private.txt": "Mine\n"})
    plan = project.run_plan(EDIT, check="true", args=["--dirty", "--publish"])
    update_branch(plan, operation)
    project.run_cli("plan", "publish")
    assert list_plan_changes(project) == ["app.py", "review.txt"]
    assert list_changes(project, "main", plan["branch"], remote) == ["app.py", "review.txt"]


def test_apply_diverged_target_asks_for_a_pull(project, update_branch):
    update_branch(project.run_plan(EDIT, check="true", args=["--publish"]), "merge")
    project.run_cli("plan", "publish")
    project.commit_files({"local.txt": "Unpushed\n"})
    project.run_cli("plan", "sync")
    assert list_plan_changes(project) == ["app.py", "review.txt"]
    assert project.run_json("plan", "apply", exit_code=3)["error"]["code"] == "target_behind"
    project.run_git("pull", "--quiet", "--no-rebase")
    assert list_plan_changes(project) == ["app.py", "review.txt"]
    project.run_cli("plan", "apply")
    assert project.list_files("main") == [WORKFLOW, "README.md", "app.py", "local.txt", "review.txt"]


def test_apply_rejected_leaves_an_outdated_target_unmoved(project, update_branch):
    update_branch(project.run_plan(EDIT, check="true", args=["--publish"]), "merge")
    project.run_cli("plan", "publish")
    project.write_files({".git/hooks/pre-commit": "#!/bin/sh\nexit 1\n"})
    (project.root / ".git/hooks/pre-commit").chmod(0o755)
    state_before = project.snapshot_checkout()
    assert project.run_json("plan", "apply", exit_code=1)["error"]["code"] == "hook_failed"
    assert project.snapshot_checkout() == state_before


def test_apply_into_other_branch_omits_the_merged_target(project, update_branch):
    project.run_git("branch", "release")
    update_branch(project.run_plan(EDIT, check="true", args=["--publish"]), "merge")
    project.run_cli("plan", "publish")
    assert project.run_json("plan", "apply", "--into", "release", exit_code=3)["error"]["code"] == "target_behind"
    project.run_git("pull", "--quiet")
    project.run_cli("plan", "apply", "--into", "release")
    assert project.list_files("release") == ["README.md", "app.py", "review.txt"]


def test_publish_deleted_large_file_is_omitted_and_teammate_continues(project, remote, clone_factory, model):
    plan = project.run_plan(*LARGE_FILE_TURNS, check="true", args=["--publish"])
    model.queue_turns(
        write_file("second.txt", "More\n"),
        report_done(),
        write_file("third.txt", "More\n"),
        report_done("By the teammate."),
    )
    project.run_cli("plan", "prompt", plan["id"], "Add more")
    project.run_cli("plan", "publish")
    teammate = clone_factory("teammate")
    teammate.run_cli("plan", "prompt", plan["id"], "Add a third")
    teammate.run_cli("plan", "publish")
    assert project.run_json("plan", "publish", exit_code=3)["error"]["code"] == "branch_moved"
    assert project.run_json("plan", "publish")["summary"] == "By the teammate."
    assert "large.bin" not in list_objects(project, remote)
    assert list_changes(project, "main", plan["branch"], remote) == ["app.py", "second.txt", "third.txt"]


@pytest.mark.parametrize("writer", ["owner", "worker"])
def test_queue_deleted_large_file_is_omitted_and_result_applies(project, remote, clone_factory, model, writer):
    model.queue_turns(submit_strategy(), *LARGE_FILE_TURNS, report_done())
    if writer == "owner":
        project.run_cli("run", "Set the value", "--check", "true", "--max-turns", 4, exit_code=3)
        project.run_cli("plan", "execute", "--queue", "--publish")
    else:
        project.run_cli("run", "Set the value", "--check", "true", "--queue", "--publish")
    assert clone_factory("worker").run_json("worker", "--once", "--publish")[0]["outcome"] == "complete"
    assert "large.bin" not in list_objects(project, remote)
    project.run_git("fetch", "--quiet")
    project.run_cli("plan", "apply")
    assert project.read_file("app.py") == "VALUE = 1\n"


@pytest.mark.parametrize("content", ["", "{", "[]", '{"habits": 3}', '{"commit": "--force"}'])
def test_publish_corrupt_state_names_the_file(project, remote, content):
    plan = project.run_plan(EDIT, check="true")
    project.run_cli("plan", "publish", "--branch", "topic")
    (path := project.get_journal_path(plan).with_name("published.json")).write_text(content)
    for command in ("publish", "execute", "cancel"):
        assert str(path) in project.run_json("plan", command, exit_code=1)["error"]["message"]
    path.unlink()
    assert "--branch topic" in project.run_cli("plan", "publish", exit_code=2).stderr
    assert project.run_git("branch", "--format=%(refname:short)", cwd=remote).split() == ["main", "topic"]
