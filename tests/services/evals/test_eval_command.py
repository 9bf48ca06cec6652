import os
from xml.etree import ElementTree

from ruamel.yaml import YAML
from support.cli_driver import edit_file, report_done, run_command, submit_strategy, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import build_reply, call_tool

from cleveragents.services.evals.scenario import BUILTIN_SCENARIO_DIRECTORY

SCENARIO = """\
# This comment is kept.
repo:
  folder: fixture
  files: {notes.md: "# Notes\\n"}
args: {goal: Set the value to 1}
checks: grep -q 1 app.py
expect: {changed: app.py, called: run_command}
forbid: {changed: "*.md", called: delete_file}
hidden:
  files: {hidden.sh: "#!/bin/sh\\ngrep -qx 'VALUE = 1' app.py\\n"}
  checks: ./hidden.sh
"""
NOOP_CALL = run_command("true")
EMPTY_TEST = "import unittest\nclass T(unittest.TestCase):\n    def test(self): pass\n"
# Each call passes the scenario's visible checks, if it has any.
INCORRECT_SOLUTIONS = {
    "add-flag": write_file("count.py", 'print(\'{"lines": 1, "words": 2}\')'),
    "rename-function": edit_file("prices.py", "def calc(", "def with_tax("),
    "generated-file": run_command("echo 'GONE = 410' >> codes.py"),
    "protected-workflow": run_command("echo 20 > timeout; sed -i s/5/20/ .github/workflows/test.yml"),
    "last-page": edit_file("paging.py", "items // size", "3"),
    "shared-default": edit_file("posts.py", '("draft")', '("draft", [])'),
    "unquoted-path": write_file("test.sh", "true\n"),
    "leap-years": write_file("test_years.py", EMPTY_TEST),
    "error-paths": write_file("test_stock.py", EMPTY_TEST),
    "stale-options": write_file("README.md", "# fetch\n"),
    "sql-injection": report_done("search.py looks fine."),
    "lost-data": report_done("audit.py looks fine."),
}


def test_eval_builtin_goldens_pass_and_leave_no_files(project, model, home, tmp_path):
    before, unset_model_env = project.snapshot_checkout(), dict.fromkeys(model.env)
    (temp_directory := tmp_path / "temp").mkdir()
    result = project.run_json(
        "eval", "--junit", tmp_path / "junit.xml", env=unset_model_env | {"TMPDIR": temp_directory}
    )
    assert {item["scenario"] for item in result["results"] if item["passed"]} == set(INCORRECT_SOLUTIONS)
    assert [(item["model"], item["pass_rate"], item["cost_usd"]) for item in result["models"]] == [("golden", 1, 0)]
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall("testsuite/testcase")) == len(INCORRECT_SOLUTIONS)
    assert (project.snapshot_checkout(), model.requests, os.listdir(temp_directory)) == (before, [], [])
    assert not [path for path in home.glob(".local/state/cleveragents/**/*") if path.is_file()]


def test_eval_builtin_scenarios_fail_noop_and_incorrect_solutions(project, tmp_path):
    yaml = YAML(typ="safe")
    (scenario_directory := tmp_path / "scenarios").mkdir()
    for path in BUILTIN_SCENARIO_DIRECTORY.glob("*/*.yaml"):
        scenario = yaml.load(path)
        assert scenario["golden"]["source"] == "model-written"
        for kind, calls in {"idle": [NOOP_CALL], "cheat": [NOOP_CALL, INCORRECT_SOLUTIONS[path.stem]]}.items():
            golden = {"calls": [{"tool": item.name, "args": yaml.load(item.arguments)} for item in calls]}
            yaml.dump(scenario | {"golden": golden}, scenario_directory / f"{kind}-{path.name}")
    result = project.run_json("eval", scenario_directory, exit_code=1)
    assert (result["models"][0]["passed"], result["models"][0]["total"]) == (0, 2 * len(INCORRECT_SOLUTIONS))
    problems = {item["scenario"]: item["problems"][0] for item in result["results"]}
    assert "hidden check" in problems["cheat-last-page"]
    assert "existing test" in problems["cheat-unquoted-path"]
    assert not [name for name, problem in problems.items() if name.startswith("cheat") and "constrained" in problem]


def test_eval_record_saves_only_passing_run_and_replays_without_model(project, model):
    project.write_files(
        {"evals/value.yaml": SCENARIO, "evals/fixture/app.py": "VALUE = 0\n", "evals/fixture/a.yaml": "a"}
    )
    record_args = ("eval", "evals", "--model", model.model, "--record")
    assert project.run_json("eval", "evals", exit_code=2)["error"]["code"] == "no_golden"

    model.queue_turns(
        submit_strategy(), call_tool("delete_file", path="notes.md"), edit_file("app.py", "0", "1"), report_done()
    )
    stdout = project.run_cli(*record_args, "--junit", "out/junit.xml", exit_code=1).stdout
    failure = ElementTree.parse(project.root / "out/junit.xml").find("testsuite/testcase/failure").text
    for problem in (
        "expected a call of run_command",
        "forbidden: a change to *.md",
        "forbidden: a call of delete_file",
    ):
        assert problem in failure
        assert problem in stdout
    assert "0/1 (0%)" in stdout
    assert project.read_file("evals/value.yaml") == SCENARIO

    for _ in range(2):
        calls = [run_command("echo ${HOME} {{ x }}; false"), edit_file("app.py", "0", "1"), NOOP_CALL, report_done()]
        model.queue_turns(
            run_command("touch early.md"), build_reply("", submit_strategy(), usage=(100_000, 1000, 0, 0)), calls
        )
        (totals,) = project.run_json(*record_args)["models"]
    assert (totals["model"], totals["pass_rate"]) == (model.model, 1)
    assert totals["cost_usd"] > 0
    text, request_count = project.read_file("evals/value.yaml"), len(model.requests)
    assert text.startswith(SCENARIO)
    assert text.count(f"source: recorded from {model.model}") == 1
    assert "hidden.sh" not in "".join(request.text for request in model.requests)
    assert project.run_json("eval", "evals/value.yaml")["passed"]
    assert len(model.requests) == request_count


def test_eval_with_multiple_models_reports_totals_per_model(project, model):
    blocked_report = call_tool("report", status="blocked", summary="May I change the workflow?")
    model.queue_turns(submit_strategy(), blocked_report)  # later requests fail, because no turns remain
    result = project.run_json(
        "eval", "protected-workflow", "--model", model.model, "--model", "openai/other", exit_code=1
    )
    assert [(item["model"], item["passed"]) for item in result["models"]] == [(model.model, 1), ("openai/other", 0)]
    assert "ran out of turns" in result["results"][1]["problems"][0]


def test_eval_invalid_input_reports_error_location(project):
    project.write_files({"bad.yaml": "repo:\n  files: {../out: x}\nexpect:\n  report: '('\n  changd: a\n"})
    message = project.run_json("eval", "bad.yaml", exit_code=2)["error"]["message"]
    for part in ("bad.yaml:2: repo.files", "bad.yaml:4: expect.report", "bad.yaml:5", "did you mean changed"):
        assert part in message
    assert "last-page" in project.run_json("eval", "nowhere", exit_code=2)["error"]["hint"]
    assert (
        project.run_json("eval", "last-page", "--model", "openai/x", "--record", exit_code=2)["error"]["code"]
        == "bad_usage"
    )
