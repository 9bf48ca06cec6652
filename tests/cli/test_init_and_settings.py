import pytest
from support.cli_driver import write_file
from support.fixtures import forked_project  # noqa: F401

UNITTEST = "import unittest, app\nclass T(unittest.TestCase):\n    def test(self): assert app.VALUE == 1\n"


@pytest.mark.parametrize(
    ("files", "checks"),
    [
        ({"tests/test_app.py": "def test(): pass"}, ["python3 -m pytest -q"]),
        ({"package.json": '{"scripts": {"test": "vitest"}}', "pnpm-lock.yaml": ""}, ["pnpm test"]),
        ({"package.json": '{"scripts": {"test": "jest"}}', "Cargo.toml": ""}, ["npm test", "cargo test"]),
        ({"go.mod": ""}, ["go test ./..."]),
        ({"Makefile": "check:\n\ntest: build\n", "go.mod": ""}, ["make test"]),
        ({"package.json": "{", "requirements.txt": "flask"}, []),
    ],
)
def test_init_detects_the_test_command(project, files, checks):
    project.write_files(files)
    assert project.run_json("init")["checks"] == checks
    assert project.run_json("config", "get", "plan.checks")["value"] == checks


def test_init_enables_checks_and_is_idempotent(project):
    project.commit_files({"tests/test_app.py": UNITTEST})
    project.run_cli("init")
    plan = project.run_plan(write_file("app.py", "VALUE = 1\n"))
    assert [(check["name"], check["passed"]) for check in plan["checks"]] == [
        ("python3 -m unittest discover -s tests", True)
    ]
    project.write_files({"go.mod": ""})
    assert project.run_json("init")["checks"] == ["python3 -m unittest discover -s tests"]


def test_format_option_overrides_the_format_setting(project):
    project.run_cli("config", "set", "core.format", "json")
    assert project.run_cli("config", "get", "plan.max_turns").json["value"] == 500
    assert project.run_cli("config", "get", "plan.max_turns", "--format", "plain").stdout == "500\n"


def test_index_settings_control_the_repo_overview(project, model):
    project.commit_files({"src/deep/inner.py": "", "vendor/big.js": ""})

    def get_first_prompt(**settings):
        model.queue_turns("Hello")
        env = {f"CLEVERAGENTS_INDEX_{key.upper()}": value for key, value in settings.items()}
        project.run_cli("actor", "run", model.model, "Hello", env=env)
        return model.requests[-1].latest_input

    assert "inner.py" in (text := get_first_prompt(exclude="vendor"))
    assert "vendor" not in text
    assert "vendor/" in (text := get_first_prompt(max_tokens="13"))
    assert "inner.py" not in text
    assert "vendor" not in get_first_prompt(enabled="false")
