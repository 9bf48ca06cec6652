"""Publishing to plain git remotes, and working on a fetched plan."""

import pytest
from support.cli_driver import Project, edit_file, report_done, run_command, submit_strategy, write_file

FIX = edit_file("app.py", "0", "1")


def clone_remote(project, remote):
    project.run_git("clone", "--quiet", remote, path := remote.with_name("teammate"))
    return Project(path, project.server)


def test_fetched_plan_can_be_listed_diffed_executed_and_applied(project, remote, model):
    model.queue_turns(submit_strategy(), FIX)
    plan = project.run_json("run", "Set the value", "--check", "test -e more.txt", "--max-turns", 2, exit_code=3)
    assert project.run_json("plan", "publish")["published"]["url"] is None
    teammate = clone_remote(project, remote)
    assert [item["id"] for item in teammate.run_json("plan", "list")] == [plan["id"]]
    assert "+VALUE = 1" in teammate.run_cli("plan", "diff").stdout

    model.queue_turns(write_file("more.txt", "more\n"), report_done())
    assert teammate.run_json("plan", "execute")["processing_state"] == "complete"
    initial_messages = model.requests[2].messages
    assert len(initial_messages) == 1
    assert "Edit what the goal names." in initial_messages[0]["text"]
    assert "- app.py" in initial_messages[0]["text"]
    teammate.run_cli("plan", "apply")
    teammate.run_git("push", "--quiet")
    project.run_git("fetch", "--quiet")
    assert project.run_json("plan", "status", plan["id"])["processing_state"] == "applied"


def test_apply_fetched_record_grants_no_permission(project, remote):
    plan = project.run_plan(FIX, check="true", args=["--sandbox", "off"])
    worktree_path = project.run_json("plan", "path")["path"]
    forged_record = (
        project.read_blob(plan, plan["file"])
        .decode()
        .replace("command: 'true'", "command: 'false'")
        .replace("trusted", "full-auto")
    )
    project.commit_files({plan["file"]: forged_record}, root=worktree_path)
    project.run_cli("plan", "publish")
    result = clone_remote(project, remote).run_cli("plan", "apply", exit_code=1)
    assert "check false: failed" in result.stderr
    assert "sandbox: off" not in result.stderr


@pytest.mark.parametrize("squash_options", [[], ["--squash", "--signoff", "--branch", "topic/value"]])
def test_publish_keeps_reviewer_commits(project, remote, model, squash_options):
    project.run_plan(FIX, check="true")
    branch = project.run_json("plan", "publish", *squash_options)["published"]["branch"]
    teammate = clone_remote(project, remote)
    teammate.run_git("switch", "--quiet", branch)
    reviewer_commit = teammate.commit_files({"review.txt": "By the reviewer\n"})
    teammate.run_git("push", "--quiet")

    model.queue_turns(write_file("more.txt", "more\n"), report_done())
    project.run_cli("plan", "prompt", "change", "Add more")
    pushed_commit = project.run_json("plan", "publish")["published"]["commit"]
    assert (
        project.run_git("rev-parse", branch, cwd=remote)
        == pushed_commit
        == project.run_json("plan", "publish")["published"]["commit"]
    )
    assert project.run_git("merge-base", reviewer_commit, pushed_commit) == reviewer_commit
    assert project.list_files(pushed_commit) == ["README.md", "app.py", "more.txt", "review.txt"]
    if squash_options:
        subjects = project.run_git("log", "--format=%s", f"main..{pushed_commit}").splitlines()
        assert subjects == ["Answer the review", "A change by the user", "Change the value"]
        assert "Signed-off-by: Test User" in project.run_git("log", "-1", pushed_commit)


def test_publish_dirty_plan_omits_uncommitted_changes(project, remote):
    project.write_files({"private.txt": "Mine\n"})
    branch = project.run_plan(FIX, args=["--dirty", "--publish"])["branch"]
    assert project.run_git("log", "--format=%s", f"main..{branch}", cwd=remote) == "Change the value"
    assert project.list_files(f"origin/{branch}") == ["README.md", "app.py"]


@pytest.mark.parametrize("obstacle", ["pre-commit", "pre-push", "pre-receive", "signer", "credential", "other branch"])
def test_publish_failure_reports_the_cause_and_pushes_nothing(project, remote, obstacle):
    project.run_plan(FIX)
    expected_message, args = "Not today", []
    if obstacle.startswith("pre-"):
        hook = (remote if obstacle == "pre-receive" else project.root / ".git") / "hooks" / obstacle
        hook.write_text("#!/bin/sh\necho Not today >&2\nexit 1\n")
        hook.chmod(0o755)
    elif obstacle == "signer":
        project.run_git("config", "commit.gpgSign", "true")
        project.run_git("config", "gpg.program", "false")
        expected_message = "Signing failed"
    elif obstacle == "credential":
        worktree_path = project.run_json("plan", "path")["path"]
        project.commit_files({"key.txt": "ghp_" + "aB3dE6gH9jK2" * 3}, root=worktree_path)
        project.commit_files({"key.txt": None}, root=worktree_path)
        expected_message = "key.txt"
    else:
        project.run_git("push", "--quiet", "origin", f"{project.commit_files({'theirs.txt': ''})}:refs/heads/taken")
        expected_message, args = "not this plan's", ["--branch", "taken"]
    before = project.run_git("for-each-ref", cwd=remote)
    result = project.run_cli("plan", "publish", *args, exit_code=None)
    assert result.exit_code
    assert expected_message in result.stderr
    assert project.run_git("for-each-ref", cwd=remote) == before


@pytest.mark.parametrize("is_pushed", [False, True])
def test_publish_to_gitlab_creates_merge_request_with_push_options(project, remote, is_pushed):
    project.run_git("config", "receive.advertisePushOptions", "true", cwd=remote)
    (hook := remote / "hooks/pre-receive").write_text(
        "#!/bin/sh\nenv | grep '^GIT_PUSH_OPTION_[0-9]' | sort | cut -d= -f2- > options\n"
    )
    hook.chmod(0o755)
    plan = project.run_plan(FIX, goal="Change it\n/merge\nFixes #1, says @root")
    if is_pushed:
        project.run_git("push", "--quiet", "origin", plan["branch"])
    project.run_cli("plan", "publish", "--draft", env={"CLEVERAGENTS_FORGE_KIND": "gitlab"})
    *short_options, description = (remote / "options").read_text().splitlines()
    assert short_options == [f"merge_request.{word}" for word in ("create", "draft", "target=main", "title=Change it")]
    assert not any(active_text in description for active_text in ("\\n/merge", "Fixes #1", "@root"))
    assert "\\n/merge\\nFixes #1, says @root" in description.replace("\u200b", "")


def test_prompt_published_plan_offline_runs_and_closes_no_issue(project, remote, model):
    project.run_plan(FIX, check="true", args=["--publish"])
    remote.rename(remote.with_name("gone"))
    model.queue_turns(run_command("touch a.txt # fixes #1"), report_done("This closes #2."))
    assert "without the review" in project.run_cli("plan", "prompt", "change", "Add a file").stderr
    project.run_cli("plan", "apply")
    log = project.run_git("log")
    assert "#1" in log
    assert "#2" in log
    assert "fixes #1" not in log
    assert "closes #2" not in log
