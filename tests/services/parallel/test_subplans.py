"""Subplans: ordering, merging, failures and limits."""

import os
import signal
import threading
from contextlib import suppress

import pytest
from support.cli_driver import Project, edit_file, report_done, run_command, wait_until, write_file
from support.definitions import build_step, get_error_text, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.goal_router import GoalRouter
from support.model_server import build_http_error, build_reply, call_tool, stall_response


def spawn_subplans(*goals, **options):
    return call_tool(
        "spawn_subplans",
        subplans=[goal if isinstance(goal, dict) else build_subplan(goal) for goal in goals],
        **options,
    )


def build_subplan(goal, **fields):
    return {"name": goal, "goal": goal, **fields}


def run_parent_plan(project, *args, **options):
    return project.run_json("run", "top", "--subplans", "--check", "true", *args, **options)


def list_outcomes(plan):
    return [(item["name"], item["outcome"]) for item in plan["subplans"]]


def get_parent_tool_result(router, index=1):
    return [message["text"] for message in router.list_requests("top")[-1].messages if message["role"] == "tool"][index]


def get_states_by_title(project):
    return {plan["title"]: plan["processing_state"] for plan in project.run_json("plan", "list")}


def defer_turn(release_event, turn):
    return lambda request: release_event.wait(60) and turn


def test_subplans_run_concurrently_and_are_applied_with_parent(project, model):
    barrier = threading.Barrier(3)
    child_turns = {name: [lambda _, name=name: [barrier.wait(60), write_file(name, f"{name}\n")][1]] for name in "abc"}
    router = GoalRouter(
        model, top=[write_file("first", "x"), spawn_subplans(*"abc"), run_command("cat a b c > all")], **child_turns
    )
    before = project.snapshot_checkout()
    plan = run_parent_plan(project)
    assert project.snapshot_checkout() == before
    assert list_outcomes(plan) == [(name, "merged") for name in "abc"]
    assert project.read_blob(plan, "all") == b"a\nb\nc\n"
    assert "first" in router.list_requests("a")[0].text  # branched from the parent plan
    assert all(f"Did {name}." in get_parent_tool_result(router, 2) for name in "abc")
    assert plan["usage"]["input_tokens"] == sum(request.token_count for request in model.requests)
    spawn_decision = project.run_json("plan", "tree")[-1]
    assert spawn_decision["type"] == "subplan_spawn"
    merges = [item["subject"] for item in project.run_json("plan", "explain", spawn_decision["id"])["commits"]]
    assert merges == [f"Merge subplan {name}: {name}" for name in "abc"]
    project.run_cli("plan", "apply")
    assert set(get_states_by_title(project).values()) == {"applied"}
    assert project.run_json("why", "b:1").items() >= {"goal": "b", "parent": plan["id"], "step": 2}.items()
    project.run_fsck()


def test_max_parallel_limits_concurrent_subplans(project, model):
    router = GoalRouter(
        model, top=[spawn_subplans(*"abc", max_parallel=1)], **{name: [write_file(name, name)] for name in "abc"}
    )
    run_parent_plan(project)
    assert router.list_requests("a")[-1].received_at < router.list_requests("b")[0].received_at
    assert router.list_requests("b")[-1].received_at < router.list_requests("c")[0].received_at


def test_subplan_output_is_transformed_validated_and_passed_on(project, model):
    output_report = call_tool(
        "report", status="done", summary="Found.", evidence=["Read"], output={"names": ["x", "y"], "noise": 1}
    )
    producer = build_subplan("find", output_schema={"type": "object", "required": ["names"]})
    consumer = build_subplan("use", depends_on=["find"], input="{last: find.result.output.names[-1]}")
    invalid_consumer = consumer | build_subplan("wrong", input_schema={"type": "array"})
    router = GoalRouter(
        model,
        top=[spawn_subplans(consumer, producer, invalid_consumer, build_subplan("then", depends_on=["wrong"]))],
        find=[output_report, output_report],
    )
    plan = run_parent_plan(project)
    assert '"last": "y"' in router.list_requests("use")[0].text
    assert "noise" not in router.list_requests("use")[0].text
    assert dict(list_outcomes(plan)) == {"find": "merged", "use": "merged", "wrong": "failed", "then": "cancelled"}
    assert "Its input is invalid" in get_parent_tool_result(router)
    assert "It depends on wrong" in get_parent_tool_result(router)
    assert not router.list_requests("wrong") + router.list_requests("then")


def test_action_subplan_results_are_sent_to_parent_actor(project, model):
    write_definition(
        project, "actor", "note", type="tool", steps=[build_step("write_file", path="{{ path }}", content="note\n")]
    )
    write_definition(project, "action", "note", execution_actor="note", arguments=[{"name": "path", "required": True}])
    plans = [
        build_subplan("one") | {"goal": "one {{ word }}", "checks": ["test -e one"]},
        {"name": "two", "action": "note", "input": "{path: join('', [one.result.changed_files[0], '.note'])}"},
    ]
    subplans = {"mode": "sequential", "plans": plans}
    write_definition(project, "action", "both", description="top", arguments=[{"name": "word"}], subplans=subplans)
    router = GoalRouter(model, one=[write_file("one", "1")])
    plan = project.run_json("plan", "use", "both", "--arg", "word=please")
    assert {"one", "one.note"} < set(project.list_files(plan["branch"]))
    assert "one please" in router.list_requests("one")[0].text
    assert "Did one." in router.list_requests("top")[-1].text


def route_conflicting_subplans(model, merge, **extra_turns):
    """Return a router whose subplans edit the same line; `a` is listed first but finishes after `b`."""
    b_finished = threading.Event()
    return GoalRouter(
        model,
        top=[spawn_subplans("a", "b", merge=merge)],
        a=[defer_turn(b_finished, edit_file("app.py", "0", "'from a'")), write_file("a", "a")],
        b=[edit_file("app.py", "0", "'from b'"), report_done(), lambda _: b_finished.set() or report_done()],
        **extra_turns,
    )


def test_last_wins_keeps_later_subplan_and_reports_dropped_lines(project, model):
    router = route_conflicting_subplans(model, "last_wins")
    plan = run_parent_plan(project)
    assert project.read_blob(plan, "app.py") == b"VALUE = 'from b'\n"
    assert project.read_blob(plan, "a") == b"a"
    assert "-VALUE = 'from a'" in get_parent_tool_result(router)
    assert "-VALUE = 'from a'" in plan["subplans"][1]["note"]


def test_merge_conflict_is_resolved_by_agent_by_default(project, model):
    router = route_conflicting_subplans(model, None)
    resolution_turns = iter([write_file("app.py", "VALUE = 'both'\n"), report_done()])
    model.respond = lambda request: (
        next(resolution_turns) if "from a" in request.messages[0]["text"] else router(request)
    )
    plan = run_parent_plan(project)
    assert project.read_blob(plan, "app.py") == b"VALUE = 'both'\n"
    assert "resolved by the agent" in plan["subplans"][1]["note"]


def test_fail_on_conflict_pauses_for_user_resolution(project, model):
    route_conflicting_subplans(model, "fail_on_conflict")
    plan = run_parent_plan(project, exit_code=3)
    assert list_outcomes(plan) == [("a", "merged"), ("b", "open")]
    project.open_worktree(plan["subplans"][1]).write_files({"app.py": "VALUE = 'by hand'\n"})
    assert project.read_blob(project.run_json("plan", "execute"), "app.py") == b"VALUE = 'by hand'\n"


def test_failed_subplan_is_retried_and_attempts_are_recorded(project, model):
    def fail_until_retry(request):
        return write_file("a", "a") if "why the last attempt" in request.text else build_http_error(400, "No luck")

    router = GoalRouter(
        model, top=[spawn_subplans("a", "b", retries=1)], a=[fail_until_retry], b=[build_http_error(400, "Never")]
    )
    plan = run_parent_plan(project)
    attempts = sorted((item["name"], item["attempt"], item["outcome"]) for item in plan["subplans"])
    assert attempts == [("a", 1, "failed"), ("a", 2, "merged"), ("b", 1, "failed"), ("b", 2, "failed")]
    assert get_parent_tool_result(router).startswith(
        "These subplans did not succeed, and none of their work is merged: b"
    )
    assert "Never" in get_parent_tool_result(router)


def test_subplan_with_provider_error_stays_open_and_keeps_work(project, model):
    router = GoalRouter(
        model, top=[spawn_subplans("a")], a=[write_file("a", "a"), build_http_error(401, "Bad key", "invalid_api_key")]
    )
    assert list_outcomes(run_parent_plan(project, exit_code=3)) == [("a", "open")]
    router.turns["a"].pop()
    assert list_outcomes(project.run_json("plan", "execute")) == [("a", "merged")]
    assert sum(router.count_turns(request) == 1 for request in router.list_requests("a")) == 1


def test_fail_fast_cancels_siblings_and_timeout_fails_subplan(project, model):
    router = GoalRouter(
        model,
        top=[spawn_subplans("a", "b", fail_fast=True), spawn_subplans("c", timeout=1)],
        a=[stall_response()],
        c=[stall_response()],
    )
    router.turns["b"] = [build_http_error(400, "Never")]
    plan = run_parent_plan(project)
    assert list_outcomes(plan) == [("a", "cancelled"), ("b", "failed"), ("c", "failed")]
    assert "not finished after 1 s" in plan["subplans"][2]["note"]
    assert get_states_by_title(project) == {"top": "complete"} | dict.fromkeys("abc", "cancelled")


def test_execute_after_subplan_failure_reruns_only_failed_subplan(project, model):
    write_definition(
        project, "action", "both", description="top", subplans={"plans": [build_subplan("a"), build_subplan("b")]}
    )
    router = GoalRouter(model, a=[write_file("a", "a")], b=[build_http_error(400, "Down")])
    assert project.run_json("plan", "use", "both", exit_code=1)["error"]["code"] == "subplan_failed"
    request_count, router.turns["b"] = len(router.list_requests("a")), [write_file("b", "b")]
    assert list_outcomes(project.run_json("plan", "execute")) == [("a", "merged"), ("b", "failed"), ("b", "merged")]
    assert len(router.list_requests("a")) == request_count


@pytest.mark.parametrize("kill_children", [False, True])
def test_execute_after_parent_kill_skips_finished_subplans(project, model, kill_children):
    release_event, names = threading.Event(), [f"child{number}" for number in range(8)]
    turns = {name: [write_file(name, name)] for name in names}
    for name in names[1::2]:
        turns[name].append(defer_turn(release_event, report_done()))
    router = GoalRouter(model, top=[spawn_subplans(*names)], **turns)
    subprocess_project = Project(project.root, model)
    with subprocess_project.start_cli("run", "top", "--subplans", "--check", "true") as parent:
        wait_until(lambda: all(len(router.list_requests(name)) >= 3 for name in names), 180)
        wait_until(lambda: all(get_states_by_title(project)[name] in ("complete", "applied") for name in names[::2]))
        with open(f"/proc/{parent.pid}/task/{parent.pid}/children") as children_file:
            children = list(map(int, children_file.read().split())) if kill_children else []
        for pid in (parent.pid, *children):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    request_counts = {name: len(router.list_requests(name)) for name in names[::2]}
    release_event.set()
    plan = project.run_json("plan", "execute")
    assert list_outcomes(plan) == [(name, "merged") for name in names]
    assert set(names) < set(project.list_files(plan["branch"]))
    assert request_counts == {name: len(router.list_requests(name)) for name in names[::2]}
    assert all(sum(router.count_turns(request) == 1 for request in router.list_requests(name)) == 1 for name in names)


def test_pause_resume_and_cancel_propagate_to_descendants(project, model):
    router = GoalRouter(model, top=[spawn_subplans("mid")], mid=[spawn_subplans("leaf")], leaf=[stall_response()])
    for run_count, command, state in ((1, "pause", "paused"), (2, "cancel", "cancelled")):
        with project.start_cli(*(["run", "top", "--subplans"] if run_count == 1 else ["plan", "resume"])) as parent:
            wait_until(lambda run_count=run_count: len(router.list_requests("leaf")) == 1 + run_count)
            project.run_cli("plan", command)
            parent.communicate()
        assert get_states_by_title(project) == dict.fromkeys(("top", "mid", "leaf"), state)


def test_subplans_share_parent_turn_limit(project, model):
    GoalRouter(model, top=[spawn_subplans(*"abc")], **{name: [write_file(name, name)] for name in "abc"})
    assert run_parent_plan(project, "--max-turns", "8", exit_code=3)["error"]["code"] == "bound_reached"
    assert len(model.requests) == 8
    plan = project.run_json("plan", "execute", "--max-turns", "8")
    assert list_outcomes(plan) == [(name, "merged") for name in "abc"]


def test_subplan_cost_counts_toward_parent_limit(project, model):
    GoalRouter(
        model,
        top=[spawn_subplans("a")],
        a=[build_reply("", report_done(), usage=(1, 100_000, 0, 0)), write_file("a", "a")],
    )
    plan = run_parent_plan(project, "--max-cost", "0.2", exit_code=3)
    assert "Cost limit reached" in plan["error"]["message"]
    assert plan["usage"]["cost_usd"] > 0.2


def test_subplan_permissions_do_not_exceed_parent(project, model):
    write_definition(project, "action", "wide", description="wide", allow=[{"op": "write_file"}])
    subplans = {"plans": [build_subplan("plain"), {"name": "wide", "action": "wide"}]}
    allow = [{"op": "write_file", "paths": ["docs/"]}]
    write_definition(
        project, "action", "narrow", description="top", allow=allow, invariants=["Be kind"], subplans=subplans
    )
    router = GoalRouter(
        model, **{name: [write_file("app.py", "no"), write_file(f"docs/{name}", "yes")] for name in ("plain", "wide")}
    )
    plan = project.run_json("plan", "use", "narrow")
    assert [change["path"] for change in plan["changes"]] == ["docs/plain", "docs/wide"]
    assert all("Be kind" in router.list_requests(name)[0].text for name in ("plain", "wide"))


def test_spawn_enforces_max_depth_and_delegates(project, model):
    write_definition(project, "actor", "helper", system_prompt="You are the helper.")
    write_definition(project, "action", "lead", description="top", delegates=["helper"])
    router = GoalRouter(
        model,
        top=[
            spawn_subplans(build_subplan("a", actor="openai/other")),
            spawn_subplans(build_subplan("a", actor="helper")),
        ],
        a=[spawn_subplans("b")],
    )
    project.run_json("plan", "use", "lead", env={"CLEVERAGENTS_PLAN_MAX_DEPTH": "1"})
    assert "may not delegate to openai/other" in get_parent_tool_result(router)
    assert "plan.max_depth" in router.list_requests("a")[-1].text + str(router.list_requests("a")[-1].messages)
    assert not router.list_requests("b")


def test_approve_on_parent_answers_subplan_question(project, model):
    uncertain_decision = call_tool("record_decision", question="Which?", chosen="this", confidence=0.1)
    GoalRouter(model, top=[spawn_subplans("a", confidence=0.5)], a=[uncertain_decision, write_file("a", "a")])
    assert (
        "Start these subplans?"
        in run_parent_plan(project, "--automation-profile", "cautious", exit_code=3)["error"]["message"]
    )
    assert "Subplan a: Accept this decision?" in project.run_json("plan", "approve", exit_code=3)["error"]["message"]
    assert list_outcomes(project.run_json("plan", "approve")) == [("a", "merged")]


def test_full_auto_applies_only_parent_to_target(project, model):
    GoalRouter(model, top=[spawn_subplans("a")], a=[write_file("a", "a")])
    assert run_parent_plan(project, "--automation-profile", "full-auto")["processing_state"] == "applied"
    assert project.run_git("log", "--first-parent", "--format=%s").split("\n") == ["Merge plan: top", "First commit"]


def test_revert_spawn_decision_removes_subplan_changes(project, model):
    router = GoalRouter(model, top=[spawn_subplans("a")], a=[write_file("a", "a")])
    plan, router.turns["top"] = run_parent_plan(project), [write_file("mine", "x")]
    decision_id = project.run_json("plan", "tree")[-1]["id"]
    plan = project.run_json("plan", "correct", decision_id, "--mode", "revert", "--guidance", "Do it yourself")
    assert list_outcomes(plan) == [("a", "undone")]
    assert project.run_git("ls-tree", "-r", "--name-only", plan["branch"]).split() == [
        plan["file"],
        "README.md",
        "app.py",
        "mine",
    ]
    assert get_states_by_title(project)["a"] == "cancelled"


@pytest.mark.parametrize("is_defined", [False, True])
@pytest.mark.parametrize("subject", ["Start subplans: a, b", "Merge subplan a: a", "Subplan a: merged"])
def test_execute_after_rollback_into_batch_completes_batch(project, model, is_defined, subject):
    write_definition(
        project, "action", "both", description="top", subplans={"plans": [build_subplan("a"), build_subplan("b")]}
    )
    top_turns = [] if is_defined else [spawn_subplans("a", "b")]
    router = GoalRouter(model, top=top_turns, a=[write_file("a", "a")], b=[write_file("b", "b")])
    plan = project.run_json("plan", "use", "both") if is_defined else run_parent_plan(project)
    commit = next(item["commit"] for item in project.run_json("plan", "log") if item["subject"] == subject)
    project.run_cli("plan", "rollback", plan["id"], commit)
    plan = project.run_json("plan", "execute")
    assert sorted(name for name, outcome in list_outcomes(plan) if outcome in ("merged", "open")) == ["a", "b"]
    assert [change["path"] for change in plan["changes"]] == ["a", "b"]
    expected_start_count = 2 if subject.startswith("Start") else 1
    assert sum(router.count_turns(request) == 0 for request in router.list_requests("a")) == expected_start_count


def test_guidance_and_options_propagate_to_subplans(project, model):
    release_event = threading.Event()
    router = GoalRouter(
        model,
        top=[spawn_subplans("a")],
        a=[defer_turn(release_event, write_file("a", "a")), build_http_error(401, "No", "invalid_api_key")],
    )
    with project.start_cli("run", "top", "--subplans") as parent:
        wait_until(lambda: len(router.list_requests("a")) == 2)
        project.run_cli("plan", "prompt", "top", "Use tabs")
        wait_until(lambda: len(list(project.root.glob(".git/cleveragents/plans/*/inbox/[0-9]*"))) == 2)
        release_event.set()
        parent.communicate()
    assert "Use tabs" in router.list_requests("a")[-1].latest_input
    assert "not merged yet" in get_error_text(project, "plan", "apply", "top", "--yes", exit_code=3)
    assert "only into its parent" in get_error_text(project, "plan", "apply", "a", "--into", "main")
    router.turns["a"][1] = write_file("docs", "x")
    project.run_cli("plan", "execute", "--model", "openai/other", "--invariant", "Be kind")
    assert router.list_requests("a")[-1].body["model"] == "other"
    assert b"Be kind" in router.list_requests("a")[-1].raw
    project.run_cli("plan", "apply")
    assert "Revert its parent" in get_error_text(project, "plan", "revert", "a")


def test_subplans_and_notes_do_not_commit_environment_values(project, model):
    write_definition(project, "action", "ping", description="top ${THE_HOST}", delegates=[model.model])
    note = call_tool("propose_note", text="zebra77host is the host")
    router = GoalRouter(model, top=[spawn_subplans({"goal": "a ping zebra77host"}), note])
    env = {"THE_HOST": "zebra77host"}
    project.run_cli("trust", "--yes", env=env)
    project.run_cli("plan", "use", "ping", env=env)
    assert "a ping zebra77host" in router.list_requests("a")[0].text
    assert "zebra77host" not in project.run_git("log", "--all", "--patch", "--decorate")


@pytest.mark.parametrize(
    ("subplans", "expected_error"),
    [
        ({"plans": [build_subplan("a", depends_on=["b"]), build_subplan("b", depends_on=["a"])]}, "cycle"),
        ({"plans": [build_subplan("a", depends_on=["z"])]}, "no such subplan"),
        ({"plans": [build_subplan("a"), build_subplan("a")]}, "two subplans are named a"),
        ({"plans": [build_subplan("a"), build_subplan("b", depends_on=["a"])], "mode": "parallel"}, "parallel mode"),
        ({"plans": [{"name": "a"}]}, "needs a `goal`"),
        ({"plans": [{"action": "missing"}]}, "missing"),
        ({"plans": [{"action": "bad"}]}, "cycle"),
    ],
)
def test_invalid_subplan_definition_creates_no_plan(project, subplans, expected_error):
    write_definition(project, "action", "bad", subplans=subplans)
    assert expected_error in get_error_text(project, "plan", "use", "bad")
    assert project.run_json("plan", "list") == []
