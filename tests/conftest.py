import os

import pytest
from hypothesis import settings
from ruamel.yaml import YAML

pytest.register_assert_rewrite("support")

from support import sample_projects  # noqa: E402
from support.cli_driver import APP_SOURCE  # noqa: E402
from support.forked import HybridProject  # noqa: E402
from support.model_server import PROTOCOLS, ModelServer  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

PRESERVED_ENV_PREFIXES = ("PATH", "CI", "TMPDIR", "SSL_CERT_FILE", "PYTEST_", "TEST_CURRENT_GIT")
# What `make test` omits: sweeps, real toolchains, and files whose tests each start many processes or wait for timeouts.
SLOW_TEST_PATHS = (
    "cli/test_diff_command",
    "cli/test_manual_examples",
    "cli/test_output_and_prompts",
    "cli/test_why_command",
    "core/test_tracing",
    "definitions/test_example_definitions",
    "git/test_subprocesses",
    "integration/",
    "plans/test_flags",
    "plans/test_index",
    "providers/test_sdk_imports",
    "released/test_resuming",
    "sandbox/test_build_caches",
    "sandbox/test_node_dependencies",
    "sandbox/test_python_dependencies",
    "server/test_http_api",
    "server/test_mcp_server",
    "services/chat/test_file_changes",
    "services/chat/test_repl",
    "services/evals/",
    "services/execution/test_actors.py",
    "services/execution/test_concurrent_commands",
    "services/execution/test_decisions",
    "services/execution/test_lifecycle",
    "services/maintenance/test_corrupt_plans",
    "services/maintenance/test_gc",
    "services/merge/test_apply_approval",
    "services/merge/test_commit_hooks",
    "services/merge/test_conflicts",
    "services/merge/test_dirty_checkout",
    "services/merge/test_external_merges",
    "services/merge/test_file_moves",
    "services/merge/test_hook_state",
    "services/merge/test_large_blobs",
    "services/parallel/test_attempts",
    "services/parallel/test_subplans",
    "services/pull_requests/test_git_remotes",
    "services/pull_requests/test_github",
    "services/pull_requests/test_published_history",
    "services/triggers/",
    "services/workers/",
    "tools/test_mcp_tools",
    "tools/test_run_command",
)


@pytest.fixture(scope="session")
def outer_environment():
    """The environment variables before `home` clears them, for tests that download packages."""
    return dict(os.environ)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch, outer_environment):
    """An isolated HOME and environment, without the developer's config, API keys or state."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if not name.startswith(PRESERVED_ENV_PREFIXES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("CLEVERAGENTS_DEBUG", "1")  # Internal errors print a traceback, which `run_cli` detects.
    monkeypatch.setenv("LANG", "C.UTF-8")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (home / ".gitconfig").write_text(
        "[user]\nname = Test User\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"
        "[maintenance]\nauto = false\n"  # Background maintenance would race with tests that copy the repo.
    )
    return home


@pytest.fixture
def protocol():
    return "chat"


@pytest.fixture
def model(protocol):
    with ModelServer(protocol) as server:
        yield server


@pytest.fixture
def project(home, git_repo, model):
    """A repo with one commit. Parametrize `protocol` to use a protocol other than Chat Completions."""
    project = HybridProject(git_repo.workspace, model)
    project.commit_files({"app.py": APP_SOURCE, "README.md": "# App\n"}, "First commit")
    return project


@pytest.fixture
def definition_factory(home):
    """A function that writes a user-level definition, which requires no trust."""

    def write_user_definition(kind, name, **fields):
        path = home / f".cleveragents/{kind}s/{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        required_fields = (
            {"description": "Change the value", "definition_of_done": "It is 1"} if kind == "action" else {}
        )
        YAML(typ="safe").dump({"name": name, **required_fields, **fields}, path)

    return write_user_definition


@pytest.fixture(scope="session")
def wheels(tmp_path_factory, outer_environment):
    return sample_projects.download_wheels(tmp_path_factory.mktemp("wheels"), outer_environment)


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(SLOW_TEST_PATHS):
        item.add_marker("slow")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("every_protocol"):
        metafunc.parametrize("protocol", PROTOCOLS)


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="report every skipped test as a failure")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("fail_on_skip"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (--fail-on-skip is set)"
    return report
