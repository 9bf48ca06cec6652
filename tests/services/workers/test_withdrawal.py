"""Removing a queued plan from a remote."""

import threading

import pytest
from support.cli_driver import edit_file, report_done, submit_strategy, wait_until
from support.model_server import stall_response

from cleveragents.api import Client

EDIT = edit_file("app.py", "0", "1")


@pytest.fixture
def plan(project, remote):
    return project.run_json("run", "Set the value", "--check", "true", "--queue", "--publish")


def read_remote_state(clone_factory, plan):
    return clone_factory("observer").run_json("plan", "status", plan["id"])["processing_state"]


@pytest.mark.parametrize("origin", ["owner", "teammate", "api"])
def test_cancel_queued_plan_leaves_nothing_for_a_worker(project, clone_factory, plan, origin):
    if origin == "api":
        Client(project.root).cancel(plan["id"])
    else:
        (project if origin == "owner" else clone_factory("teammate")).run_cli("plan", "cancel")
    assert clone_factory("worker").run_json("worker", "--once", "--publish") == []
    assert read_remote_state(clone_factory, plan) == "cancelled"


def test_cancel_unreachable_remote_fails_and_retry_withdraws(project, remote, clone_factory, plan):
    offline_path = remote.rename(remote.with_name("offline"))
    assert "still queued on origin" in project.run_cli("plan", "cancel", exit_code=1).stderr
    offline_path.rename(remote)
    assert project.run_json("plan", "cancel")["processing_state"] == "cancelled"
    assert clone_factory("worker").run_json("worker", "--once") == []


def test_cancel_published_plan_offline_succeeds(project, remote):
    project.run_plan(EDIT, check="true", args=["--publish"])
    remote.rename(remote.with_name("offline"))
    assert project.run_json("plan", "cancel")["processing_state"] == "cancelled"


def test_cancel_with_local_commits_does_not_push_them(project, plan):
    project.commit_files({"private.txt": "Mine\n"}, root=project.run_json("plan", "path")["path"])
    project.run_cli("plan", "cancel")
    assert project.list_files(f"origin/{plan['branch']}") == ["README.md", "app.py"]


@pytest.mark.parametrize("lease", ["3s", "1h"], ids=["at_renewal", "at_result"])
def test_cancel_leased_plan_discards_the_result(project, remote, clone_factory, plan, model, lease):
    cancelled = threading.Event()
    model.queue_turns(
        submit_strategy(),
        EDIT,
        stall_response() if lease == "3s" else lambda request: cancelled.wait(60) and report_done(),
    )
    with clone_factory("worker").start_cli("worker", "--once", "--publish", "--lease", lease) as worker:
        try:
            wait_until(lambda: len(model.requests) == 3)
            project.run_cli("plan", "cancel")
            cancelled.set()
            assert b"lost its lease" in worker.communicate(timeout=60)[0]
        finally:
            worker.kill()
    assert project.run_git("show", f"{plan['branch']}:app.py", cwd=remote) == "VALUE = 0"
    assert project.run_git("for-each-ref", "refs/cleveragents/leases", cwd=remote) == ""


def test_cancel_after_unfetched_result_keeps_its_commits(project, remote, clone_factory, plan, model):
    model.queue_turns(submit_strategy(), EDIT, report_done())
    clone_factory("worker").run_cli("worker", "--once")
    assert "already run it" in project.run_cli("plan", "cancel").stderr
    assert read_remote_state(clone_factory, plan) == "cancelled"
    assert project.run_git("show", f"{plan['branch']}:app.py", cwd=remote) == "VALUE = 1"


@pytest.mark.parametrize("options", [[], ["--max-turns", 50]])
def test_execute_queued_plan_withdraws_it_and_publish_keeps_history(project, clone_factory, plan, model, options):
    model.queue_turns(submit_strategy(), EDIT, report_done())
    project.run_cli("plan", "execute", *options)
    assert clone_factory("worker").run_json("worker", "--once") == []
    assert project.run_json("plan", "publish")["published"]["commit"] == project.run_git("rev-parse", plan["branch"])


def test_execute_queued_plan_offline_runs_nothing(project, remote, plan, model):
    remote.rename(remote.with_name("offline"))
    assert "still queued on origin" in project.run_cli("plan", "execute", exit_code=1).stderr
    assert model.requests == []


def test_apply_queued_plan_withdraws_it(project, clone_factory, plan):
    project.commit_files({"app.py": "VALUE = 1\n"}, root=project.run_json("plan", "path")["path"])
    assert project.run_json("plan", "apply", "--yes")["processing_state"] == "applied"
    assert clone_factory("worker").run_json("worker", "--once") == []


def test_queue_after_withdrawal_runs_on_a_worker(project, clone_factory, plan, model):
    model.queue_turns(submit_strategy(), EDIT, report_done())
    project.run_cli("plan", "execute", "--max-turns", 2, exit_code=3)
    project.run_cli("plan", "execute", "--queue", "--publish")
    assert clone_factory("worker").run_json("worker", "--once")[0]["outcome"] == "complete"


def test_queue_with_attachment_is_rejected(project, remote, tmp_path):
    (path := tmp_path / "spec.txt").write_text("The value is 7.\n")
    assert (
        "spec.txt"
        in project.run_cli("run", "Follow the spec", "--attach", path, "--queue", "--publish", exit_code=2).stderr
    )
    assert project.run_git("branch", "--list", "cleveragents/*", cwd=remote) == ""


def test_worker_without_attachment_leaves_plan_queued(project, clone_factory, tmp_path):
    (path := tmp_path / "spec.txt").write_text("The value is 7.\n")
    project.run_git(
        "push", "--quiet", "origin", project.run_json("run", "Follow it", "--attach", path, "--queue")["branch"]
    )
    assert "lacks its attachments: spec.txt" in clone_factory("worker").run_json("worker", "--once")[0]["outcome"]


def test_execute_fetched_plan_without_attachment_warns_user_and_model(project, clone_factory, model, tmp_path):
    (path := tmp_path / "spec.txt").write_text("The value is 7.\n")
    model.queue_turns(submit_strategy(), EDIT, report_done())
    project.run_cli("run", "Follow it", "--check", "true", "--attach", path, "--max-turns", 2, exit_code=3)
    project.run_cli("plan", "publish")
    assert "lacks the attachments spec.txt" in clone_factory("teammate").run_cli("plan", "execute").stderr
    assert "This attachment is not available" in model.requests[-1].text


def test_queue_with_pending_guidance_gives_it_to_the_worker(project, clone_factory, model):
    model.queue_turns(submit_strategy(), EDIT, report_done())
    project.run_cli("run", "Set the value", "--check", "true", "--max-turns", 2, exit_code=3)
    project.run_cli("plan", "execute", "--allow", "docs/", "--queue", "--publish")
    clone_factory("worker").run_cli("worker", "--once")
    assert "You may now write to docs/" in model.requests[-1].text


def test_gc_force_queued_plan_withdraws_it_or_keeps_the_branch(project, remote, clone_factory, plan):
    offline_path = remote.rename(remote.with_name("offline"))
    assert "still queued on origin" in project.run_json("gc", "--force")["kept"][0]["why"]
    offline_path.rename(remote)
    project.run_cli("gc", "--force")
    assert clone_factory("worker").run_json("worker", "--once") == []
