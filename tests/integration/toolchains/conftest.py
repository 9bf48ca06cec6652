import pytest
from support import sample_projects


@pytest.fixture(params=sample_projects.CONFINING_BACKENDS)
def backend(request, home, monkeypatch):
    """The sandbox backend for every command of the test, including `plan apply`."""
    sample_projects.use_current_python(monkeypatch)
    monkeypatch.setenv("CLEVERAGENTS_SANDBOX_MODE", sample_projects.require_backend(request.param))
    return request.param
