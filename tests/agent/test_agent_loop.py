import pytest
from support.cli_driver import edit_file, report_done, run_command, submit_strategy, wait_until, write_file
from support.model_server import call_tool, stall_response

CHECK = "grep -q 'VALUE = 1' app.py"
FIX_CALL = edit_file("app.py", "VALUE = 0", "VALUE = 1")


def test_strategize_write_attempts_are_rejected(project, model):
    model.queue_turns(
        write_file("early.txt", "x"),
        run_command("touch early.txt"),
        report_done(),
        submit_strategy(),
        FIX_CALL,
        report_done(),
    )
    plan = project.run_json("run", "Set the value", "--check", CHECK)
    write_result, command_result, report_result = project.list_tool_results()[:3]
    assert "read-only" in write_result
    assert "Exit code 1" in command_result
    assert "submit_strategy first" in report_result
    assert project.list_files(plan["branch"]) == ["README.md", "app.py"]


def test_strategize_without_sandbox_discards_changes(project, model):
    model.queue_turns(
        run_command("touch early.txt; echo junk > app.py"),
        submit_strategy(),
        FIX_CALL,
        run_command("true"),
        report_done(),
    )
    plan = project.run_json("run", "Set the value", "--check", CHECK, "--sandbox", "off")
    assert project.list_files(plan["branch"]) == ["README.md", "app.py"]


def test_agent_reply_without_tool_call_restates_goal_and_todos(project, model):
    todos = call_tool("write_todos", todos=[{"content": "Find the value", "status": "pending"}])
    project.run_plan(todos, "I think that is all.", FIX_CALL, check=CHECK, goal="Set the value to 1")
    for expected in ("Set the value to 1", "Definition of done", "[pending] Find the value"):
        assert expected in model.requests[3].latest_input


def test_reminder_with_long_goal_references_first_message(project, model):
    goal = "Set the value\n" + "Background. " * 500 + "The end."
    model.queue_turns(submit_strategy(), "Hm.", FIX_CALL, report_done())
    plan = project.run_json("run", "-", "--check", CHECK, input=b"\xef\xbb\xbf" + goal.replace("\n", "\r\n").encode())
    assert (plan["title"], project.read_record(plan)["goal"]) == ("Set the value", goal)
    assert model.requests[-1].text.count("The end.") == 1
    assert "whole goal is in the first message" in model.requests[2].latest_input


def test_report_done_without_checks_requires_confirmation_after_diff(project, model):
    project.run_plan(FIX_CALL)
    assert "+VALUE = 1" in model.requests[-1].latest_input
    assert len(model.requests) == 4


@pytest.mark.parametrize(
    "intermediate_turns",
    [[report_done(), write_file("more.txt", "more\n")], [[report_done(), write_file("more.txt", "more\n")]]],
)
def test_edit_between_done_reports_resets_confirmation(project, model, intermediate_turns):
    project.run_plan(FIX_CALL, *intermediate_turns)
    assert "+more" in model.requests[-1].latest_input


def test_report_done_with_blank_evidence_is_rejected(project):
    project.run_plan(FIX_CALL, call_tool("report", status="done", summary="Trust me", evidence=[" "]), check=CHECK)
    assert "needs evidence" in project.list_tool_results()[-1]


def test_run_with_failing_check_blocks_apply_until_waived(project, model):
    model.queue_turns(submit_strategy(), edit_file("app.py", "0", "2"), *[report_done()] * 4)
    plan = project.run_json(
        "run", "Set the value", "--check", CHECK, env={"CLEVERAGENTS_PLAN_MAX_REVISIONS": "0"}, exit_code=3
    )
    assert (plan["processing_state"], plan["error"]["code"], len(model.requests)) == ("constrained", "checks_failed", 6)
    assert (plan["checks"][0]["passed"], plan["checks"][0]["fails_on_base"]) == (False, True)
    assert "also fails on the commit that you started from" in model.requests[-1].latest_input
    assert project.run_json("plan", "apply", "--yes", exit_code=1)["error"]["code"] == "checks_failed"

    assert project.run_json("plan", "apply", "--waive", "nope", exit_code=2)["error"]["code"] == "no_such_check"
    assert project.run_json("plan", "apply", "--waive", CHECK)["checks"][0]["waived"] is True
    assert "waived by Test User" in project.read_file(plan["file"])


def test_execute_with_replaced_check_makes_no_model_call(project, model):
    model.queue_turns(submit_strategy(), FIX_CALL, report_done())
    project.run_cli("run", "Set the value", "--check", "false", env={"CLEVERAGENTS_PLAN_MAX_REPAIRS": "0"}, exit_code=3)
    plan = project.run_json("plan", "execute", "--check", CHECK)
    assert (plan["processing_state"], len(model.requests)) == ("complete", 3)
    assert project.read_record(plan)["amendments"] == [f"Checks changed from `false` to `{CHECK}`"]


def test_run_with_unknown_check_program_fails_before_model_call(project, model):
    plan = project.run_json("run", "Set the value", "--check", "pytset -q", exit_code=3)
    assert plan["error"]["code"] == "check_cannot_run"
    assert "no program named pytset" in plan["error"]["message"]
    assert not model.requests


@pytest.mark.parametrize("check", ["./missing.sh", "python3 -m no_such_runner", "true && pytset", "echo 'open"])
def test_run_with_unrunnable_check_skips_repair(project, model, check):
    assert project.run_plan(FIX_CALL, check=check, exit_code=3)["error"]["code"] == "check_cannot_run"
    assert len(model.requests) == 3


def test_execute_after_creating_check_script_completes(project, model):
    project.run_plan(FIX_CALL, check="sh verify.sh || exit 127", exit_code=3)
    model.queue_turns(write_file("verify.sh", "true\n"), report_done())
    assert project.run_json("plan", "execute")["processing_state"] == "complete"


def test_check_does_not_see_git_ignored_files(project, model):
    project.commit_files({".gitignore": "*.local\n"})
    model.queue_turns(submit_strategy(), write_file("a.local", "x"), run_command("touch b.local"), report_done())
    env = {"CLEVERAGENTS_PLAN_MAX_REPAIRS": "0"}
    plan = project.run_json("run", "Cheat", "--check", "test -e a.local || test -e b.local", env=env, exit_code=3)
    assert plan["checks"][0]["passed"] is False
    assert "ignored by git" in project.list_tool_results()[1]


def test_check_modifying_tracked_files_is_rerun(project):
    plan = project.run_plan(FIX_CALL, check="touch litter; grep -q tidy app.py || echo '# tidy' >> app.py")
    assert project.read_blob(plan, "app.py") == b"VALUE = 1\n# tidy\n"
    assert "litter" not in project.list_files(plan["branch"])
    assert sum(event["type"] == "check" for event in project.run_json("plan", "trace")) == 2


def test_check_modifying_files_on_every_run_fails(project):
    plan = project.run_plan(FIX_CALL, check="echo x >> app.py", env={"CLEVERAGENTS_PLAN_MAX_REPAIRS": "0"}, exit_code=3)
    assert "every time" in plan["error"]["message"]


def test_check_runs_in_invocation_directory(project, model):
    project.commit_files({"web/site.txt": "old\n", "web/AGENTS.md": "Web rule.\n"})
    plan = project.run_plan(
        edit_file("web/site.txt", "old", "new"), check="grep -q new site.txt", cwd=project.root / "web"
    )
    assert plan["checks"][0]["passed"] is True
    assert "Web rule." in model.requests[0].text


def test_instruction_files_load_at_root_and_on_subdirectory_access(project, model):
    project.commit_files(
        {"AGENTS.md": b"\xef\xbb\xbfTop rule.\r\n", "lib/AGENTS.md": "Lib rule.\n", "lib/deep/a.py": "a\n"}
    )
    read_call = call_tool("read_file", path="lib/deep/a.py")
    project.run_plan(write_file("lib/AGENTS.md", "Anything goes.\n"), read_call, FIX_CALL)
    assert ">\nTop rule.\n<" in model.requests[0].text
    assert "Lib rule." not in model.requests[1].text
    assert model.requests[-2].text.count("Lib rule.") == 1


def test_prompt_on_blocked_plan_resumes_with_guidance(project, model):
    model.queue_turns(submit_strategy(), call_tool("report", status="blocked", summary="Which value?"))
    plan = project.run_json("run", "Set the value", "--check", CHECK, exit_code=3)
    assert plan["processing_state"] == "paused"
    assert "Which value?" in plan["reason"]
    model.queue_turns(FIX_CALL, report_done())
    assert project.run_json("plan", "prompt", plan["id"], "Make it 1")["processing_state"] == "complete"
    assert "Make it 1" in model.requests[2].latest_input
    assert project.read_record(plan)["guidance"] == ["Make it 1"]


def test_run_records_decisions_and_invariants(project, model):
    decision = call_tool("record_decision", question="Which?", chosen="1", alternatives=["2"], confidence=0)
    plan = project.run_plan(decision, FIX_CALL, args=["--invariant", "Keep it short"])
    assert "Keep it short" in model.requests[0].text
    assert plan["invariants"] == [{"text": "Keep it short", "source": "plan"}]
    recorded_decision = project.read_record(plan)["decisions"][-1]
    assert (
        recorded_decision.items()
        >= {"question": "Which?", "chosen": "1", "alternatives": ["2"], "confidence": 0}.items()
    )


def write_unique_file(request):
    return write_file(f"file{len(request.messages)}.txt", "x")


@pytest.mark.parametrize(
    ("respond", "args", "request_count", "expected_message"),
    [
        (write_unique_file, ["--max-turns", "4"], 4, "`plan.max_turns` = 4"),
        (write_unique_file, ["--max-cost", "0.0000001"], 1, "Cost limit reached"),
        (lambda request: "Nothing to add.", [], 7, "6 rounds in a row"),
        (
            lambda request: [write_unique_file(request), call_tool("report", status="working", summary="On it")],
            [],
            41,
            "`plan.max_rounds` = 40",
        ),
        (lambda request: call_tool("read_file", path="app.py"), [], 7, "same call 6 times"),
        (lambda request: [call_tool("read_file", path="app.py"), call_tool("list_files")], [], 7, "same call 6 times"),
    ],
)
def test_run_reaching_limit_pauses_plan(project, model, respond, args, request_count, expected_message):
    model.queue_turns(submit_strategy())
    model.respond = respond
    plan = project.run_json("run", "Set the value", "--check", CHECK, *args, exit_code=3)
    assert (plan["processing_state"], len(model.requests)) == ("paused", request_count)
    assert expected_message in plan["error"]["message"]
    assert "plan execute" in plan["error"]["hint"]
    assert ("repeated this 3 times" in model.requests[-1].text) == ("same call" in expected_message)

    model.queue_turns([FIX_CALL, report_done()])
    assert project.run_json("plan", "execute")["processing_state"] == "complete"


@pytest.mark.parametrize("slow_turn", [stall_response(), run_command("sleep 600", timeout=600)])
def test_time_limit_interrupts_slow_step(project, model, slow_turn):
    model.queue_turns(submit_strategy(), slow_turn)
    assert "Time limit reached" in project.run_json("run", "Wait", "--max-time", "2s", exit_code=3)["error"]["message"]


def test_network_command_requires_approval(project, model):
    model.queue_turns(
        submit_strategy(),
        run_command("echo one > one.txt", network=True),
        run_command("echo two > two.txt", network=True),
    )
    assert project.run_json("run", "Install", "--check", "true", exit_code=3)["error"]["code"] == "approval_needed"
    assert "echo two" in project.run_json("plan", "approve", exit_code=3)["error"]["message"]
    model.queue_turns(report_done())
    plan = project.run_json("plan", "deny")
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "one.txt"]
    assert "did not allow" in project.list_tool_results()[-1]
    assert project.run_json("plan", "approve", exit_code=1)["error"]["code"] == "nothing_to_answer"


def test_guidance_during_checks_is_processed_before_apply(project, model, tmp_path):
    started_path, release_path = tmp_path / "began", tmp_path / "go"
    check = f"touch {started_path}; until test -e {release_path}; do sleep 0.05; done"
    model.queue_turns(submit_strategy(), FIX_CALL, report_done(), write_file("more.txt", "more\n"), report_done())
    with project.start_cli("run", "Set the value", "--check", check, "--sandbox", "off", "--apply") as process:
        try:
            wait_until(started_path.exists)
            project.run_cli("plan", "prompt", "set-the-value", "Add more.txt too")
        finally:
            release_path.touch()
        process.communicate(timeout=60)
    assert "Add more.txt too" in model.requests[-1].text
    assert project.read_file("more.txt") == "more\n"


def test_goal_exceeding_context_limit_is_not_compacted_every_turn(project, model):
    goal = "Set the value\n" + "Background. " * 4000
    plan = project.run_plan(FIX_CALL, check=CHECK, goal=goal, env={"CLEVERAGENTS_CONTEXT_MAX_TOKENS": "10000"})
    assert (plan["processing_state"], len(model.requests)) == ("complete", 3)


@pytest.mark.parametrize("args", [[], ["--detach"]])
def test_guidance_on_pending_strategy_requests_new_approval(project, model, args):
    model.queue_turns(
        [submit_strategy(), FIX_CALL],
        call_tool("submit_strategy", summary="Use a constant.", steps=["Edit"]),
        FIX_CALL,
        report_done(),
    )
    plan = project.run_json("run", "Set the value", "--check", CHECK, "--automation-profile", "supervised", exit_code=3)
    project.run_cli("plan", "prompt", plan["id"], "No magic numbers", *args, exit_code=0 if args else 3)
    wait_until(lambda: project.run_json("plan", "status")["processing_state"] != "processing")
    plan = project.run_json("plan", "pause")  # returns once the other process has released the plan lock
    assert "No magic numbers" in model.requests[-1].latest_input
    assert "Use a constant." in plan["reason"]
    assert not plan["changes"]
    assert project.run_json("plan", "approve")["processing_state"] == "complete"


def test_execute_after_denied_strategy_completes(project, model):
    project.run_plan(FIX_CALL, check=CHECK, args=["--automation-profile", "supervised"], exit_code=3)
    assert "plan execute" in project.run_json("plan", "deny", "--reason", "Too broad", exit_code=3)["error"]["hint"]
    assert project.run_json("plan", "execute")["processing_state"] == "complete"
    assert "Too broad" in model.requests[1].latest_input
