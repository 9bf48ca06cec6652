import itertools
import os
import shutil

import pytest
from support import sample_projects
from support.sample_projects import CONFINING_BACKENDS, require_backend, run_program

from cleveragents.core import files
from cleveragents.sandbox import scratch
from cleveragents.sandbox.layout import SandboxLayout
from cleveragents.sandbox.runner import Sandbox


class SandboxedPlan:
    """A worktree of `commit` and its sandbox, used in the same sequence as in a plan."""

    def __init__(self, backend, checkout, slot, commit="HEAD", **options):
        common_dir = checkout / run_program(checkout, "git", "rev-parse", "--git-common-dir").strip()
        self.layout = SandboxLayout(checkout, common_dir, slot, files.get_state_dir() / "cache")
        self.worktree = self.layout.worktree
        self.worktree.mkdir(parents=True, exist_ok=True)
        self.run_git("read-tree", "--reset", "-u", commit)
        git_view = sample_projects.write_files(
            self.layout.git_view, {"HEAD": self.run_git("rev-parse", "HEAD"), "refs/.keep": ""}
        )
        shutil.copy(slot / "index", git_view / "index")
        self.notes = []
        self.sandbox = Sandbox(backend, self.layout, on_note=self.notes.append, **options)
        self.provision_dependencies()

    def run_git(self, *arguments):
        git_environment = {"GIT_DIR": self.layout.common_dir, "GIT_INDEX_FILE": self.layout.slot / "index"}
        return run_program(self.worktree, "git", "--work-tree=.", *arguments, env=os.environ | git_environment)

    def provision_dependencies(self):
        self.run_git("clean", "-ffdxq")
        self.sandbox.provision_worktree(lambda: self.run_git("ls-files", "-z").split("\0")[:-1])

    def commit_files(self, edits=None):
        """Write `edits`, stage all files except provisioned dependencies, and return the tree id."""
        sample_projects.write_files(self.worktree, edits or {})
        changed_paths = self.run_git("ls-files", "-zmo", "--exclude-standard").split("\0")[:-1]
        self.run_git(
            "update-index",
            "--add",
            "--remove",
            *(path for path in changed_paths if not self.sandbox.is_provisioned_path(path)),
        )
        return self.run_git("write-tree").strip()

    def break_code(self, path):
        self.commit_files({path: (self.worktree / path).read_text().replace("42", "43")})

    def run_command(self, command, timeout=120, **options):
        return self.sandbox.run_command(command, timeout=timeout, **options)

    def get_output(self, command, **options):
        result = self.run_command(command, **options)
        assert result.exit_code == 0, result.output
        return result.output.strip()

    def run_check(self, command, **options):
        self.commit_files()
        self.provision_dependencies()
        with self.sandbox.isolate_check():
            return self.run_command(command, **options)


@pytest.fixture
def plan_factory(backend):
    """A function that creates a `SandboxedPlan` for `checkout`, in `slot` or in a new slot."""
    slot_numbers = itertools.count()

    slots = set()

    def create_plan(checkout, slot=None, **options):
        slots.add(slot := slot or files.get_state_dir() / f"slot-{next(slot_numbers)}")
        return SandboxedPlan(require_backend(backend), checkout, slot, **options)

    yield create_plan
    for slot in slots:
        scratch.remove_directories(slot)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize(
            "backend",
            CONFINING_BACKENDS if "confining_backend" in metafunc.fixturenames else [*CONFINING_BACKENDS, "off"],
        )


@pytest.fixture
def confining_backend():
    """Exclude the `off` backend from the test's `backend` parameters."""


@pytest.fixture
def repo(tmp_path):
    return sample_projects.commit_files(
        tmp_path / "repo", {"README": "hello\n", "docs/page": "text\n", ".gitignore": ".env\n"}
    )


@pytest.fixture
def plan(plan_factory, repo):
    return plan_factory(repo)


@pytest.fixture(autouse=True)
def _current_python(home, monkeypatch):
    sample_projects.use_current_python(monkeypatch)
