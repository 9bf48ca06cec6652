"""Listing and looking up many plans. The state of the index must never change a result."""

import json
import shutil
import subprocess
from pathlib import Path

import click
import pytest
from ruamel.yaml import YAML
from support import require_programs, skip_unavailable
from support.cli_driver import CLI_COMMAND, Project, write_file
from support.fixtures import forked_project  # noqa: F401
from support.plan_history import (
    HistoryBuilder,
    encode_commit,
    format_plan_id,
    format_plan_name,
    format_plan_path,
    render_record,
    run_fast_import,
)

import cleveragents
from cleveragents.cli.output import FORMATS
from cleveragents.git.repo import Repo
from cleveragents.plans.review import PlanReview
from cleveragents.plans.store.plan_store import PlanStore

CHECKED = {"checks": [{"command": "true", "passed": True}]}


@pytest.fixture
def history(project):
    history = HistoryBuilder(project)
    history.add_merged_plans(
        *[CHECKED] * 4, {"reverted": True, "processing_state": "cancelled", "summary": "Two\nlines\n\n"}
    )
    history.add_plan_branches(*[CHECKED] * 4, files={"app.py": b"VALUE = 1\n"})
    history.add_plan_branches({"title": "\u4e16\u754c \x1b[31m red"}, ref_prefix="refs/remotes/origin")
    return history


def get_index_directory(history):
    return history.project.root / ".git/cleveragents/cache/index"


def run_queries(history):
    commands = (
        ("plan", "list"),
        ("plan", "list", "--format", "json"),
        ("stats",),
        ("plan", "status", format_plan_id(6)),
    )
    return [history.project.run_cli(*command).stdout for command in commands]


def list_states(history, *args):
    return {plan["id"]: plan["processing_state"] for plan in history.project.run_json("plan", "list", *args)}


def test_list_with_cold_or_warm_index_matches_plan_summaries(history):
    store = PlanStore(Repo(history.project.root))
    summaries = [PlanReview(store.load_plan(format_plan_name(number))).build_summary() for number in range(1, 11)]
    for _ in ("cold", "warm"):
        assert (
            history.project.run_cli("plan", "list", "--format", "json").stdout == json.dumps(summaries, indent=2) + "\n"
        )
        assert YAML(typ="safe").load(history.project.run_cli("plan", "list", "--format", "yaml").stdout) == summaries
    assert list(list_states(history, "--state", "cancelled")) == [format_plan_id(5)]
    assert list_states(history, "--action", "other") == {}


def test_list_with_many_plans_uses_same_layout(history):
    table_formats = [output_format for output_format in FORMATS if output_format not in ("json", "yaml")]
    short_lines = {
        output_format: history.project.run_cli("plan", "list", "--format", output_format).stdout.splitlines()
        for output_format in table_formats
    }
    history.add_merged_plans(*[{}] * 300)
    for output_format in table_formats:
        lines = history.project.run_cli("plan", "list", "--format", output_format).stdout.splitlines()
        assert len(lines) == len(short_lines[output_format]) + 300
        assert list(map(click.unstyle, lines[:11])) == list(map(click.unstyle, short_lines[output_format][:11]))
        assert "\x1b[31m red" not in "".join(lines)
    assert list(list_states(history)) == [format_plan_id(number) for number in range(1, 311)]


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"T000", b"T111"), lambda data: b"x"],
)
def test_queries_with_corrupt_index_return_same_output(history, corrupt):
    expected = run_queries(history)
    for file in get_index_directory(history).iterdir():
        file.write_bytes(corrupt(file.read_bytes()))
    assert run_queries(history) == expected


def test_queries_with_unwritable_index_return_same_output(history):
    expected = run_queries(history)
    shutil.rmtree(get_index_directory(history))
    get_index_directory(history).write_text("in the way")
    assert run_queries(history) == expected


def test_list_in_read_only_repo_succeeds(history):
    require_programs("bwrap")
    read_only_wrapper = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev"]
    if subprocess.run([*read_only_wrapper, "true"], capture_output=True).returncode:
        skip_unavailable("bubblewrap does not work here")
    commands = (["plan", "list"], ["stats"])
    outputs = [
        subprocess.check_output([*read_only_wrapper, *CLI_COMMAND, *args], cwd=history.project.root, text=True)
        for args in commands
    ]
    assert not get_index_directory(history).exists()
    assert outputs == [history.project.run_cli(*args).stdout for args in commands]


def test_list_ignores_index_of_other_version(history, tmp_path):
    history.project.run_json("plan", "list")
    package = shutil.copytree(Path(cleveragents.__file__).parent, tmp_path / "cleveragents")
    review_module = package / "plans/review.py"
    review_module.write_text(review_module.read_text().replace('"name": plan.name,', '"name": plan.name, "novel": 1,'))
    upgraded_project = Project(history.project.root, history.project.server)
    assert all(plan["novel"] for plan in upgraded_project.run_json("plan", "list", env={"PYTHONPATH": str(tmp_path)}))
    assert not any("novel" in plan for plan in history.project.run_json("plan", "list"))


def test_list_concurrently_from_different_heads_shares_index(history, tmp_path):
    project = history.project
    project.run_git("worktree", "add", "--detach", tmp_path / "earlier")
    history.add_merged_plans({}, {})
    checkouts = [project.root, tmp_path / "earlier"] * 3
    for process, plan_count in zip(
        [project.start_cli("plan", "list", cwd=cwd) for cwd in checkouts], [12, 10] * 3, strict=True
    ):
        with process:
            stdout, stderr = process.communicate()
        assert (len(stdout.splitlines()), stderr) == (plan_count + 1, b"")


def test_list_after_commit_reset_and_merge_reflects_head(history):
    project = history.project
    assert len(list_states(history)) == 10
    project.commit_files(
        {
            format_plan_path(1): None,
            format_plan_path(2): render_record(2, history.base, reverted=True, processing_state="cancelled"),
        }
    )
    states = list_states(history)
    assert format_plan_id(1) not in states
    assert (states[format_plan_id(2)], states[format_plan_id(6)]) == ("cancelled", "complete")
    project.run_git("reset", "--hard", "HEAD~")
    project.run_git("merge", "--no-edit", f"cleveragents/{format_plan_name(6)}")
    project.run_git("reflog", "expire", "--expire=now", "--all")
    project.run_git("gc", "--prune=now")
    states = list_states(history)
    assert states[format_plan_id(1)] == states[format_plan_id(2)] == states[format_plan_id(6)] == "applied"


def test_list_after_worktree_edit_shows_stale_check_and_overlap(project):
    first_plan, second_plan = (project.run_plan(write_file(name, "1\n"), check="true") for name in ("one", "two"))
    assert project.run_json("plan", "list")[1]["checks"][0]["passed"]
    assert not project.get_status(first_plan)["overlaps"]
    project.open_worktree(second_plan).write_files({"one": "2\n"})
    assert project.run_json("plan", "list")[1]["checks"][0]["stale"]
    assert [other["paths"] for other in project.get_status(first_plan)["overlaps"]] == [["one"]]


@pytest.mark.parametrize("output_format", ["plain", "json", "yaml"])
def test_list_redacts_by_current_environment(history, output_format):
    secret = "Zq8'long\"Enough-value"
    history.add_merged_plans({"title": f"Use {secret} now"})
    list_arguments = ("plan", "list", "--format", output_format)
    for env in ({"APP_TOKEN": secret}, {}, {"APP_TOKEN": secret}, {}):
        stdout = history.project.run_cli(*list_arguments, env=env).stdout
        assert ("Enough-value" in stdout, "[REDACTED:APP_TOKEN]" in stdout) == (not env, bool(env))


def test_list_with_invalid_record_warns_and_shows_other_plans(history):
    history.project.commit_files({format_plan_path(1): render_record(1, history.base) + b"surprise: 1\n"})
    for command in (("plan", "list"), ("plan", "list"), ("stats",)):
        assert f"{format_plan_path(1)}:" in history.project.run_cli(*command).stderr
    assert len(list_states(history)) == 9


def test_list_indents_subplan_under_parent(history):
    history.add_plan_branches({"parent": format_plan_id(6)}, {"parent": format_plan_id(11)})
    lines = history.project.run_cli("plan", "list").stdout.splitlines()
    title_offset = lines[0].index("TITLE")
    assert [line[title_offset:] for line in lines[6:10]] == ["Task 6", "  - Task 11", "    - Task 12", "Task 7"]
    assert (
        f"Task 11 (subplan of {format_plan_name(6)[-6:]})" in history.project.run_cli("plan", "list", "Task 11").stdout
    )


def test_find_merged_plan_by_any_name_needs_no_index(history):
    adopted = {"file": (file := ".cleveragents/plans/Add-search.yml"), "blob": "0" * 40}
    text = render_record(99, history.base, adopted=adopted, action="local/by hand")
    history.project.commit_files({file: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")})

    def find_plan_id(name):
        return PlanStore(Repo(history.project.root)).find_plan(name).record.id

    assert {
        find_plan_id(name) for name in (format_plan_id(2), format_plan_name(2), format_plan_name(2)[-6:], "task-2")
    } == {format_plan_id(2)}
    assert find_plan_id("add-search") == find_plan_id(f"add-search-{format_plan_name(99)[-6:]}") == format_plan_id(99)
    assert not get_index_directory(history).exists()
    assert (
        find_plan_id(format_plan_id(99))
        == find_plan_id(format_plan_id(99)[:-1])
        == find_plan_id(format_plan_name(99)[-6:])
        == find_plan_id("add-s")
        == format_plan_id(99)
    )
    assert PlanStore(Repo(history.project.root)).is_action_used("local/by hand")


def test_is_action_used_ignores_cancelled_plans(history):
    cancelled_fields = {"action": "local/once@1", "processing_state": "cancelled"}
    history.add_merged_plans(cancelled_fields | {"reverted": True})
    history.add_plan_branches(cancelled_fields)
    assert not PlanStore(Repo(history.project.root)).is_action_used("local/once")
    history.add_plan_branches(cancelled_fields | {"processing_state": "queued"}, ref_prefix="refs/remotes/origin")
    assert PlanStore(Repo(history.project.root)).is_action_used("local/once")


def test_status_finds_changes_deep_in_history(project):
    def add_unrelated_commits(name):
        commits = (
            encode_commit("refs/heads/main", "Other", {name: b"%d" % n}, None if n else "main^0") for n in range(23)
        )
        run_fast_import(project.root, commits)
        project.run_git("reset", "--hard")

    plan = project.run_plan(write_file("one", "1\n"))
    add_unrelated_commits("before")
    project.apply_plan(plan, "--squash")
    project.run_git("branch", "-D", plan["branch"])
    add_unrelated_commits("after")
    assert [change["path"] for change in project.get_status(plan)["changes"]] == ["one"]
    project.run_json("plan", "revert", plan["id"])
    add_unrelated_commits("later")
    status = project.run_json("plan", "status")
    assert status["reverted"]
    assert [change["path"] for change in status["changes"]] == ["one"]
