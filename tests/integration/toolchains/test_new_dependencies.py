"""Plans that add a package from a local index. The user's dependency directories must not change."""

from dataclasses import dataclass

import pytest
from support import require_programs, sample_projects
from support.cli_driver import Project, report_done, run_command, submit_strategy, write_file
from support.sample_projects import PYTHON_SOURCE_PATH, snapshot_directory

pytestmark = pytest.mark.usefixtures("backend")


@dataclass
class DependencyCase:
    project: Project
    dependency_directory: str
    edit: object  # A tool call that makes the code import the new package.
    check: str
    add_command: str
    setup_command: str
    lock_files: dict  # With these files, `setup_command` installs the new package.


@pytest.fixture
def python_case(tmp_path, model, wheels, monkeypatch):
    root = sample_projects.create_python_project(tmp_path / "repo", wheels)
    sample_projects.commit_files(root, {"requirements.txt": "pytest\n"})
    monkeypatch.setenv("UV_FIND_LINKS", str(wheels))
    with sample_projects.serve_python_index(tmp_path / "index", monkeypatch):
        yield DependencyCase(
            Project(root, model),
            dependency_directory=".venv",
            edit=write_file(PYTHON_SOURCE_PATH, "import extra\n\nANSWER = 6 * extra.VALUE\n"),
            check="pytest -q",
            add_command="uv add extra",
            setup_command="pip install -r requirements.txt",
            lock_files={"requirements.txt": "pytest\nextra==1.0\n"},
        )


@pytest.fixture
def node_case(tmp_path, model):
    require_programs("node", "npm")
    sample_projects.build_npm_package(tmp_path / "registry", "six", "module.exports = 6;")
    sample_projects.build_npm_package(tmp_path / "registry", "seven", "module.exports = 7;")
    files = {
        ".gitignore": "node_modules/\n",
        ".npmrc": "audit=false\n",
        "package.json": {"name": "sample", "scripts": {"test": "node test.js"}},
        "index.js": 'module.exports = require("six") * 7;\n',
        "test.js": 'require("assert").equal(require("."), 42);\n',
    }
    with sample_projects.serve_directory(tmp_path / "registry") as url:
        root, updated_root = (sample_projects.write_files(tmp_path / name, files) for name in ("repo", "later"))
        sample_projects.run_program(root, "npm", "install", f"{url}/six.tgz")
        sample_projects.run_program(updated_root, "npm", "install", f"{url}/six.tgz", f"{url}/seven.tgz")
        yield DependencyCase(
            Project(sample_projects.commit_files(root), model),
            dependency_directory="node_modules",
            edit=write_file("index.js", 'module.exports = require("six") * require("seven");\n'),
            check="npm test",
            add_command=f"npm install {url}/seven.tgz",
            setup_command="npm ci",
            lock_files={name: (updated_root / name).read_text() for name in ("package.json", "package-lock.json")},
        )


@pytest.fixture(params=["python", "node"])
def case(request):
    case = request.getfixturevalue(f"{request.param}_case")
    snapshot_before = snapshot_directory(case.project.root / case.dependency_directory)
    yield case
    assert snapshot_directory(case.project.root / case.dependency_directory) == snapshot_before


def assert_applies(case, plan):
    """Assert that the check of `plan` passed, and passes again on the merged tree."""
    assert (plan["processing_state"], plan["checks"][0]["passed"]) == ("complete", True)
    assert not [path for path in case.project.list_files(plan["branch"]) if path.startswith(case.dependency_directory)]
    case.project.commit_files({"NOTES": "The target has moved.\n"})
    result = case.project.run_cli("plan", "apply", "--yes")
    assert f"check {case.check}: passed" in result.stderr


def test_add_dependency_with_network_option_applies(case):
    plan = case.project.run_plan(case.edit, run_command(case.add_command), check=case.check, args=["--network"])
    assert case.project.read_blob(plan, "uv.lock" if case.dependency_directory == ".venv" else "package-lock.json")
    assert_applies(case, plan)


def test_add_dependency_with_approved_command_applies(case, model):
    model.queue_turns(
        submit_strategy(), case.edit, report_done(), run_command(case.add_command, network=True), report_done()
    )
    paused_plan = case.project.run_json("run", "Use the package", "--check", case.check, exit_code=3)
    assert "module" in model.requests[3].latest_input
    assert "failed" in model.requests[3].latest_input
    assert "network" in paused_plan["error"]["message"]
    assert case.add_command in paused_plan["error"]["message"]
    assert_applies(case, case.project.run_json("plan", "approve"))


def test_add_dependency_with_setup_and_lock_file_applies(case, model):
    case.project.commit_files({".cleveragents/config.toml": f'[sandbox]\nsetup = "{case.setup_command}"\n'})
    case.project.run_cli("trust", "--yes")
    model.queue_turns(
        submit_strategy(),
        run_command(case.check),
        [case.edit, *(write_file(*item) for item in case.lock_files.items())],
        report_done(),
    )
    result = case.project.run_cli("run", "Use the package", "--check", case.check, "--format", "json")
    assert result.stderr.count("Running setup") == 2
    assert_applies(case, result.json)
