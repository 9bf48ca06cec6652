import pytest
from released.snapshot import restore_snapshot
from support.forked import ForkedProject


@pytest.fixture
def project(home, tmp_path, model):
    """The installation that commit 5edf89e wrote, restored at another path."""
    return ForkedProject(restore_snapshot(tmp_path, home), model)
