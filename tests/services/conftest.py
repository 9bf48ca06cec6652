import pytest
from support.forked import HybridProject


@pytest.fixture
def remote(project, tmp_path):
    """The path of a bare `origin` remote that contains `main`."""
    project.run_git("init", "--quiet", "--bare", path := tmp_path / "remote.git")
    project.run_git("remote", "add", "origin", path)
    project.run_git("push", "--quiet", "--set-upstream", "origin", "main")
    return path


@pytest.fixture
def clone_factory(project, remote):
    def create_clone(name):
        project.run_git("clone", "--quiet", remote, path := remote.with_name(name))
        return HybridProject(path, project.server)

    return create_clone
