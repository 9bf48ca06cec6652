"""`run` starts the checkout before it creates the plan."""

from support.cli_driver import edit_file, report_done, run_command, submit_strategy
from support.fixtures import subprocess_project  # noqa: F401

from cleveragents.git.repo import Repo
from cleveragents.sandbox.worktree import open_worktree, prefetch_checkout


def test_run_reuses_prefetched_checkout_as_worktree(project, home):
    project.run_plan(edit_file("app.py", "0", "1"), run_command("cat app.py; git status --short"))
    assert project.list_tool_results()[2] == "VALUE = 1\n[Exit code 0]"
    assert [slot.name for slot in home.glob(".local/state/*/repos/*/pool/*/")] == ["0"]


def test_open_worktree_after_prefetch_includes_newer_commit(project):
    repo = Repo(project.root)
    with prefetch_checkout(repo, repo.resolve_commit("HEAD")):
        worktree = open_worktree(repo, project.commit_files({"app.py": "later\n", ".cleveragents/plans/a.yaml": "x"}))
        assert (worktree.root / "app.py").read_text() == "later\n"
        worktree.close()


def test_command_inherits_user_certificate_variables(project):
    project.run_plan(
        run_command("echo ${SSL_CERT_FILE-unset} ${SSL_CERT_DIR-unset}"), env={"SSL_CERT_FILE": "/etc/mine.pem"}
    )
    assert project.list_tool_results()[1].startswith("/etc/mine.pem unset")


def test_run_without_commands_does_not_import_the_sandbox(project, model):
    model.queue_turns(submit_strategy(), edit_file("app.py", "0", "1"), report_done(), report_done())
    stderr = project.run_cli("run", "Edit", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "cleveragents.sandbox.worktree" in stderr
    assert "cleveragents.sandbox.runner" not in stderr
