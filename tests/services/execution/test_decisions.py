"""The decision tree, corrections and rollback."""

import shutil
import signal
from functools import partial

import pytest
from support.cli_driver import report_done, submit_strategy, wait_until, write_file
from support.definitions import write_definition
from support.fixtures import forked_project  # noqa: F401
from support.forked import kill_at_write
from support.model_server import call_tool, stall_response


def record_decision(question, chosen, **fields):
    return call_tool("record_decision", question=question, chosen=chosen, **fields)


TURNS = [
    write_file("early.txt", "kept-early\n"),
    record_decision("Which store?", "use-xml", alternatives=["json"], rationale="It is there", confidence=0.9),
    [
        call_tool("write_todos", todos=[{"content": "wrong-todo", "status": "in_progress"}]),
        write_file("store.xml", "wrong-edit\n"),
    ],
    record_decision("Which name?", "long-name"),
    write_file("name.txt", "wrong-name\n"),
]


@pytest.fixture
def plan(project):
    return project.run_plan(*TURNS, check="test -e early.txt", args=["--invariant", "Keep it short"])


def list_decisions(project, *args):
    return project.run_json("plan", "tree", *args)


def find_decision_id(project, chosen):
    return next(item["id"] for item in list_decisions(project, "--superseded") if item["chosen"] == chosen)


def correct_decision(project, chosen, *args, mode="revert", guidance="Use JSON", **options):
    return project.run_json(
        "plan", "correct", find_decision_id(project, chosen), "--mode", mode, "--guidance", guidance, *args, **options
    )


def find_commit(project, subject):
    return next(item["commit"] for item in project.run_json("plan", "log") if item["subject"] == subject)


def test_tree_is_rooted_at_goal_and_lists_each_decision_type(project, model):
    strategy_call = call_tool(
        "submit_strategy", summary="Two files", steps=["Write"], decisions=[{"question": "Where?", "chosen": "Here"}]
    )
    model.queue_turns(
        strategy_call, record_decision("How?", "So"), report_done(), write_file("a", "a"), report_done(), report_done()
    )
    plan = project.run_json("run", "Add a", "--check", "test -e a", "--invariant", "Be brief")
    project.run_cli("plan", "prompt", plan["id"], "Look again")
    decisions = list_decisions(project)
    index_by_id = {item["id"]: index for index, item in enumerate(decisions, 1)}
    assert [(item["type"], item["chosen"], index_by_id.get(item["parent"])) for item in decisions] == [
        ("prompt_definition", "Add a", None),
        ("invariant_enforced", "Be brief", 1),
        ("strategy_choice", "Here", 1),
        ("strategy_choice", "Two files", 1),
        ("implementation_choice", "So", 4),
        ("error_recovery", "Send it back to be repaired", 4),
        ("user_intervention", "Look again", 4),
    ]
    assert (decisions[4]["step"], decisions[4]["turn"]) == (2, 2)
    assert decisions[4]["commit"] == find_commit(project, "Set the strategy")
    assert "   ├─ " in project.run_cli("plan", "tree").stdout
    record = project.read_record(plan)
    assert (record["failures"], record["models"], record["turns"]) == ({"test -e a": 1}, [model.model], 6)


def test_explain_lists_resulting_commits_in_repo_and_clone(project, plan, tmp_path):
    decision_ids = [find_decision_id(project, chosen) for chosen in ("use-xml", "long-name", "Change the value")]
    project.apply_plan(plan)
    project.run_git("clone", "--quiet", "--single-branch", project.root, tmp_path / "clone")
    for checkout in (project, project.with_root(tmp_path / "clone")):
        subjects = [
            [item["subject"] for item in checkout.run_json("plan", "explain", decision_id)["commits"]]
            for decision_id in decision_ids
        ]
        assert subjects == [["Add store.xml"], ["Add name.txt"], ["Add early.txt", "Add store.xml", "Add name.txt"]]
    stdout = project.run_cli("plan", "explain", decision_ids[0]).stdout
    assert all(text in stdout for text in ("Which store?", "It is there", "json", "0.9", "Add store.xml"))


@pytest.mark.every_protocol
def test_revert_removes_undone_turns_and_edits(project, model, plan):
    old_tip, earlier_requests = project.run_git("rev-parse", plan["branch"]), list(model.requests)
    model.queue_turns(write_file("store.json", "{}\n"), report_done())
    corrected = correct_decision(project, "use-xml")
    new_requests = model.requests[len(earlier_requests) :]
    assert len(new_requests) == 2
    for word in (b"use-xml", b"Which store", b"wrong-", b"long-name"):
        assert not any(word in request.raw for request in new_requests)
    assert new_requests[0].messages[:-1] == earlier_requests[2].messages  # earlier turns are resent, not rerun
    assert "Use JSON" in new_requests[0].latest_input
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "early.txt", "store.json"]
    assert corrected["processing_state"] == "complete"
    assert corrected["usage"]["input_tokens"] > plan["usage"]["input_tokens"]
    assert "todos" not in project.read_record(plan)
    project.run_git("merge-base", "--is-ancestor", old_tip, plan["branch"])
    assert [item["chosen"] for item in list_decisions(project, "--superseded") if item["superseded"]] == [
        "use-xml",
        "long-name",
    ]
    assert [item["type"] for item in list_decisions(project)][-2:] == ["strategy_choice", "user_intervention"]
    assert project.run_json("plan", "replay")["identical"]


@pytest.mark.every_protocol
def test_revert_within_reply_keeps_preceding_calls(project, model):
    plan = project.run_plan(
        [
            "I pick undone-text",
            write_file("a", "a"),
            record_decision("Which?", "undone-choice"),
            write_file("b", "undone-b"),
        ],
        check="true",
    )
    model.queue_turns(report_done())
    correct_decision(project, "undone-choice")
    assert b"undone-" not in model.requests[-1].raw
    assert "Created a." in project.list_tool_results()
    assert project.list_files(plan["branch"]) == ["README.md", "a", "app.py"]


@pytest.mark.parametrize("chosen", ["Change the value", "Edit what the goal names."])
def test_revert_goal_or_strategy_reruns_strategize(project, model, plan, chosen):
    model.queue_turns(write_file("too-soon", "x"), submit_strategy(), write_file("early.txt", "new\n"), report_done())
    correct_decision(project, chosen)
    assert "Strategize is read-only" in project.list_tool_results()[0]
    assert b"kept-early" not in model.requests[-1].raw
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "early.txt"]
    assert [item["type"] for item in list_decisions(project)] == [
        "prompt_definition", "invariant_enforced", "user_intervention", "strategy_choice",
    ]  # fmt: skip


def test_append_correction_keeps_existing_changes(project, model, plan):
    model.queue_turns(write_file("store.json", "{}\n"), report_done())
    correct_decision(project, "use-xml", mode="append")
    assert all(text in model.requests[-2].latest_input for text in ("Which store?", "use-xml", "Use JSON"))
    assert {"store.xml", "name.txt", "store.json"} < set(project.list_files(plan["branch"]))
    assert list_decisions(project)[-1]["parent"] == find_decision_id(project, "use-xml")


def test_correct_dry_run_previews_without_changing_branch(project, plan):
    tip = project.run_git("rev-parse", plan["branch"])
    revert_preview = correct_decision(project, "use-xml", "--dry-run")
    assert revert_preview["files"] == ["name.txt", "store.xml"]
    assert [item["subject"] for item in revert_preview["commits"]] == ["Add store.xml", "Add name.txt"]
    assert [item["chosen"] for item in revert_preview["decisions"]] == ["use-xml", "long-name"]
    append_preview = correct_decision(project, "use-xml", "--dry-run", mode="append")
    assert append_preview["files"] == append_preview["decisions"] == append_preview["commits"] == []
    assert project.run_git("rev-parse", plan["branch"]) == tip


def test_revert_removes_later_guidance(project, model, plan):
    model.queue_turns(report_done(), "Thinking.", report_done())
    project.run_cli("plan", "prompt", plan["id"], "later-guidance")
    correct_decision(project, "use-xml")
    assert b"later-guidance" not in model.requests[-1].raw
    assert project.read_record(plan)["guidance"] == ["Use JSON"]


def test_revert_removes_pending_guidance(project, model):
    model.queue_turns(submit_strategy(), *TURNS, stall_response(), report_done())
    with project.start_cli("run", "Go", "--check", "true") as process:
        wait_until(lambda: len(model.requests) == 7)
        correct_decision(project, "use-xml", mode="append", guidance="keep-xml")
        assert "keep-xml" in correct_decision(project, "use-xml", "--dry-run")["guidance"][0]
        correct_decision(project, "use-xml")
        process.communicate()
    assert b"keep-xml" not in model.requests[-1].raw
    commits = project.run_json("plan", "explain", "1")["commits"]
    assert [item["subject"] for item in commits] == ["Add early.txt"]


def test_revert_escalation_restores_original_actor(project, model):
    env = {"CLEVERAGENTS_PLAN_ESCALATION_ACTOR": "openai/strong", "CLEVERAGENTS_PLAN_MAX_REPAIRS": "0"}
    model.queue_turns(
        submit_strategy(), report_done(), write_file("a", "a"), report_done(), write_file("a", "a"), report_done()
    )
    assert project.run_json("run", "Go", "--check", "test -e a", env=env)["execution_actor"] == "openai/strong"
    assert correct_decision(project, "openai/strong", env=env)["execution_actor"] == model.model


def test_revert_within_graph_node_keeps_earlier_turns(project, model):
    write_definition(
        project, "actor", "graph", type="graph", route={"entry_node": "a", "nodes": [{"id": "a", "type": "agent"}]}
    )
    write_definition(project, "action", "job", execution_actor="graph")
    model.queue_turns(*TURNS, report_done(), report_done())
    project.run_cli("plan", "use", "job")
    correct_decision(project, "use-xml")
    assert project.list_tool_results() == ["Created early.txt."]
    assert "Use JSON" in model.requests[-1].latest_input


def test_rollback_after_rebase_supersedes_later_decisions(project, plan):
    project.commit_files({"theirs.txt": "theirs\n"})
    project.open_worktree(plan).run_git("rebase", "--quiet", "main")
    assert correct_decision(project, "use-xml", exit_code=1)["error"]["code"] == "rebased"
    project.run_cli("plan", "rollback", plan["id"], find_commit(project, "Add early.txt"))
    assert "implementation_choice" not in [item["type"] for item in list_decisions(project)]
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "early.txt", "theirs.txt"]


def test_rollback_to_earlier_commit_can_be_undone(project, model, plan):
    tip, original_messages = project.run_git("rev-parse", plan["branch"]), model.requests[-1].messages
    rolled_back_plan = project.run_json("plan", "rollback", plan["id"], find_commit(project, "Add store.xml")[:8])
    assert (rolled_back_plan["processing_state"], rolled_back_plan["checks"][0]["passed"]) == ("paused", None)
    assert "name.txt" not in project.list_files(plan["branch"])
    assert [item["chosen"] for item in list_decisions(project)][-2] == "use-xml"
    model.queue_turns(report_done())
    project.run_cli("plan", "execute")
    assert project.list_tool_results()[-1] == "Created store.xml."
    restored_plan = project.run_json("plan", "rollback", plan["id"], tip)
    assert (restored_plan["processing_state"], restored_plan["checks"][0]["passed"]) == ("complete", True)
    assert project.read_code_tree(plan["branch"]) == project.read_code_tree(tip)
    assert [item["chosen"] for item in list_decisions(project)][-2] == "long-name"
    model.queue_turns(report_done())
    project.run_cli("plan", "prompt", plan["id"], "Once more")
    assert model.requests[-1].messages[: len(original_messages)] == original_messages


def test_revert_after_sync_keeps_target_changes(project, model, plan):
    project.commit_files({"theirs.txt": "theirs\n"})
    project.run_cli("plan", "sync")
    model.queue_turns(report_done())
    correct_decision(project, "use-xml")
    project.apply_plan(plan)
    assert project.list_files("HEAD") == ["README.md", "app.py", "early.txt", "theirs.txt"]


def test_revert_reintroducing_conflict_is_rejected(project, plan):
    project.commit_files({"early.txt": "theirs\n"})
    project.run_cli("plan", "sync", "--resolve", "ours")
    tip = project.run_git("rev-parse", plan["branch"])
    assert "early.txt" in correct_decision(project, "use-xml", exit_code=3)["error"]["message"]
    assert project.run_git("rev-parse", plan["branch"]) == tip


def test_revert_keeps_undone_user_edits_reachable(project, model, plan):
    user_worktree = project.open_worktree(plan)
    user_worktree.write_files({"mine.txt": "by hand\n"})
    assert "mine.txt" in correct_decision(project, "use-xml", "--dry-run")["files"]
    model.queue_turns(report_done())
    correct_decision(project, "use-xml")
    assert not (user_worktree.root / "mine.txt").exists()
    assert user_worktree.list_dirty_paths() == []
    assert project.run_git("show", f"{find_commit(project, 'Keep the edits made by hand')}:mine.txt") == "by hand"


def test_correct_without_journal_resumes_from_record(project, model, plan):
    shutil.rmtree(project.get_journal_path(plan).parent)
    model.queue_turns(write_file("store.json", "{}\n"), report_done())
    correct_decision(project, "use-xml")
    assert "Edit what the goal names." in model.requests[-1].text
    assert b"wrong-" not in model.requests[-1].raw
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "early.txt", "store.json"]
    steps = [item["step"] for item in project.run_json("plan", "log") if item["step"]]
    assert steps == sorted(set(steps))


def test_execute_with_truncated_journal_keeps_root_decision(project, model):
    plan = project.run_json("run", "Go", "--check", "true", "--queue")
    project.get_journal_path(plan).write_bytes(project.get_journal_path(plan).read_bytes().splitlines(keepends=True)[0])
    model.queue_turns(submit_strategy(), report_done())
    project.run_cli("plan", "execute")
    assert [item["type"] for item in list_decisions(project)] == ["prompt_definition", "strategy_choice"]


def test_revert_stops_running_plan(project, model):
    model.queue_turns(submit_strategy(), *TURNS, stall_response(), report_done())
    with project.start_cli("run", "Go", "--check", "true") as process:
        wait_until(lambda: len(model.requests) == 7)
        decision_id = project.run_json("plan", "tree")[2]["id"]
        plan = project.run_json("plan", "correct", decision_id, "--mode", "revert", "--guidance", "Use JSON")
        process.communicate()
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "early.txt"]


def test_revert_discards_approval_of_undone_call(project, model):
    uncertain_decision = record_decision("Which?", "this", confidence=0.2)
    model.queue_turns(submit_strategy(), uncertain_decision, report_done())
    project.run_cli("run", "Go", "--check", "true", "--automation-profile", "cautious", exit_code=3)
    project.run_cli("plan", "approve")
    model.queue_turns(uncertain_decision, report_done())
    assert correct_decision(project, "this", exit_code=3)["error"]["code"] == "approval_needed"
    project.run_cli("plan", "deny", "--reason", "Not that")
    assert list_decisions(project)[-1].items() >= {"type": "user_intervention", "rationale": "Not that"}.items()


def test_rollback_killed_at_any_write_is_atomic(project, model, plan, tmp_path):
    commit, verified_indexes = find_commit(project, "Add early.txt"), set()
    model.respond = lambda request: report_done()
    for write_index in range(1, 200):
        project_copy = project.copy_to(tmp_path / str(write_index))
        kill = partial(kill_at_write, write_index)
        if (
            project_copy.run_cli("plan", "rollback", plan["id"], commit, exit_code=None, prepare=kill).exit_code
            != -signal.SIGKILL
        ):
            break
        if "store.xml" not in project_copy.list_files(plan["branch"]) and len(verified_indexes) < 3:
            project_copy.run_cli("plan", "execute")
            assert b"wrong-" not in model.requests[-1].raw
            verified_indexes.add(write_index)
    assert verified_indexes


@pytest.mark.parametrize(
    ("args", "expected_error"),
    [
        (["explain", "nonsense"], "not the id of a decision"),
        (["explain", "99"], "has no decision 99"),
        (["correct", "4", "--mode", "revert"], "guidance is empty"),
        (["rollback", "change", "--", "--all"], "not a commit of plan"),
    ],
)
def test_decision_command_with_invalid_argument_reports_error(project, plan, args, expected_error):
    assert expected_error in project.run_cli("plan", *args, exit_code=2).stderr


def test_correct_superseded_decision_or_applied_plan_fails(project, model, plan):
    model.queue_turns(report_done())
    correct_decision(project, "use-xml")
    assert correct_decision(project, "long-name", exit_code=2)["error"]["code"] == "superseded"
    project.apply_plan(plan)
    assert correct_decision(project, "Use JSON", exit_code=1)["error"]["code"] == "plan_closed"
