"""Read-only commands return the values that commit 5edf89e stored."""

import json
import shutil

import pytest
from released.expected import EXPECTED, PLANS, get_plan_id, select_fields
from released.snapshot import DATA_DIRECTORY, get_state_directory

from cleveragents.api import Client

# One plan for each shape of history, since each command starts a process. `list` and `status` cover every plan.
SAMPLED_PLANS = ("merged", "squashed", "reverted", "conflicted", "killed", "corrected", "parent", "dirty")
# Fields that the current code computes for these plans, and does not read from the stored data.
DERIVED_FIELDS = {
    "killed": ["reason"],
    "conflicted": ["changes", "checks", "confidence"],  # from the resolution in its worktree
    "waived": ["checks"],  # see test_apply_locally_waived_check_succeeds
}


def get_expected_status(name):
    omitted_fields = ["flags", *DERIVED_FIELDS.get(name, ())]  # `flags` are messages, computed for every plan
    return {key: value for key, value in PLANS[name]["status"].items() if key not in omitted_fields}


def omit_private_fields(event):
    """Omit the checksum and the provider's form of a message, which `plan trace` does not print."""
    return {key: value for key, value in event.items() if key not in ("crc", "native")}


@pytest.mark.parametrize("cache", ["released", "deleted"])
def test_list_released_plans_returns_stored_values(project, cache):
    if cache == "deleted":
        shutil.rmtree(project.root / ".git/cleveragents/cache")
    statuses = map(get_expected_status, PLANS)
    expected = [{key: status[key] for key in EXPECTED["list_fields"] if key in status} for status in statuses]
    assert select_fields(project.run_json("plan", "list"), expected) == expected


def test_status_released_plans_returns_stored_values(project):
    for name in PLANS:
        expected = get_expected_status(name)
        assert select_fields(project.run_json("plan", "status", get_plan_id(name)), expected) == expected, name


@pytest.mark.parametrize(("command", "options"), [("log", []), ("tree", ["--superseded"])])
def test_history_released_plans_returns_stored_values(project, command, options):
    for name in SAMPLED_PLANS:
        expected = PLANS[name][command]
        actual = project.run_json("plan", command, get_plan_id(name), *options)
        assert select_fields(actual, expected) == expected, name


def test_diff_released_plans_returns_stored_patch(project):
    for name in sorted(set(SAMPLED_PLANS) - {"conflicted"}):
        assert project.run_cli("plan", "diff", get_plan_id(name)).stdout == PLANS[name]["diff"], name


def test_diff_conflicted_plan_includes_partial_resolution(project):
    assert "+resolved before the upgrade\n" in project.run_cli("plan", "diff", get_plan_id("conflicted")).stdout


def test_trace_released_plans_returns_journal_events(project):
    for name in (*SAMPLED_PLANS, "limit_responses", "limit_anthropic"):
        journal = DATA_DIRECTORY / "git/cleveragents/plans" / get_plan_id(name) / "journal.jsonl"
        expected = [json.loads(line, object_hook=omit_private_fields) for line in journal.read_text().splitlines()]
        assert select_fields(project.run_json("plan", "trace", get_plan_id(name)), expected) == expected, name


def test_why_released_commits_returns_stored_values(project):
    for line, expected in EXPECTED["why"].items():
        assert select_fields(project.run_json("why", line), expected) == expected, line


def test_client_released_plans_returns_stored_values(project):
    client = Client(project.root)
    expected_states = {get_plan_id(name): outputs["status"]["processing_state"] for name, outputs in PLANS.items()}
    assert {plan.id: plan.processing_state for plan in client.plans()} == expected_states
    expected_diffs = {name: outputs["diff"] for name, outputs in PLANS.items() if name != "conflicted"}
    assert {name: client.diff(get_plan_id(name)) for name in expected_diffs} == expected_diffs
    plan_id, outputs = get_plan_id("corrected"), PLANS["corrected"]
    assert client.status(plan_id).branch == outputs["status"]["branch"]
    assert [entry.commit for entry in client.commits(plan_id)] == [entry["commit"] for entry in outputs["log"]]
    decisions = client.decisions(plan_id, superseded=True)
    assert [decision.superseded for decision in decisions] == [entry["superseded"] for entry in outputs["tree"]]
    assert [plan.title for plan in client.subplans(get_plan_id("parent"))] == ["child_a", "child_b"]


def test_session_show_released_session_returns_stored_messages(project):
    expected = EXPECTED["session"]
    assert [session["id"] for session in project.run_json("session", "list")] == [expected["id"]]
    assert select_fields(project.run_json("session", "show", expected["id"]), expected) == expected


def test_list_released_definitions_returns_stored_values(project):
    for kind, expected in EXPECTED["definitions"].items():
        actual = {definition["name"]: definition for definition in project.run_json(kind, "list")}
        assert select_fields(actual, expected) == expected, kind


def test_config_get_released_files_returns_stored_values(project):
    assert project.run_cli("config", "get", "plan.max_cost").stdout.strip() == "7"
    assert project.run_cli("config", "get", "plan.max_turns").stdout.strip() == "600"


def test_tool_run_released_trust_record_is_required_and_accepted(project, home):
    assert "users" in project.run_cli("tool", "run", "list-tables").stdout
    (get_state_directory(home, project.root) / "trusted").unlink()
    assert project.run_json("tool", "run", "list-tables", exit_code=3)["error"]["code"] == "untrusted"
