"""The processes that a `Client` starts."""

import os

import psutil
from support.cli_driver import edit_file, report_done, submit_strategy, wait_until
from support.fixtures import forked_project  # noqa: F401

from cleveragents.api import Client


def test_client_resume_fetched_plan_runs_it_and_leaves_no_zombie(project, tmp_path, monkeypatch):
    plan = project.run_json("run", "Change the value", "--queue")
    project.run_git("clone", "--quiet", project.root, tmp_path / "clone")
    project.server.queue_turns(submit_strategy(), edit_file("app.py", "0", "1"), report_done(), report_done())
    for name, value in project.server.env.items():
        monkeypatch.setenv(name, value)
    earlier_children = set(psutil.Process(os.getpid()).children())
    client = Client(tmp_path / "clone")
    client.resume(plan["id"])
    assert client.wait(plan["id"]).processing_state == "complete"
    wait_until(lambda: set(psutil.Process(os.getpid()).children()) <= earlier_children)
