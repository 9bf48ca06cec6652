"""Commands that write a config or definition file preserve its mode, its symlink and the spelling of its keys."""

import pytest
from support.definitions import get_error_text, write_definition
from support.fixtures import forked_project  # noqa: F401


@pytest.fixture
def user_config(home):
    (home / ".cleveragents").mkdir()
    return home / ".cleveragents/config.toml"


def get_mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("is_symlink", [False, True])
def test_config_set_keeps_mode_and_symlink(project, user_config, tmp_path, is_symlink):
    target = tmp_path / "dotfiles.toml" if is_symlink else user_config
    target.touch(mode=0o600)
    if is_symlink:
        user_config.symlink_to(target)
    project.run_cli("config", "set", "plan.max_turns", "7")
    assert "max_turns = 7" in target.read_text()
    assert get_mode(target) == 0o600
    assert user_config.is_symlink() == is_symlink


def test_config_set_creates_private_user_config(project, user_config):
    project.run_cli("config", "set", "provider.key_command", "pass show key")
    assert get_mode(user_config) == 0o600


def test_update_definition_keeps_mode(project, tmp_path):
    (path := project.root / write_definition(project, "action", "job")).chmod(0o600)
    replacement = tmp_path / write_definition(project, "action", "job", root=tmp_path, description="Changed")
    project.run_cli("action", "create", "--config", replacement, "--update")
    assert "Changed" in path.read_text()
    assert get_mode(path) == 0o600


def test_config_set_and_unset_find_key_in_other_spelling(project, user_config):
    user_config.write_bytes(b"[Plan]\r\nmax-turns = 20\r\n")
    project.run_cli("config", "set", "plan.max_turns", "7")
    assert user_config.read_bytes() == b"[Plan]\r\nmax-turns = 7\r\n"
    project.run_cli("config", "unset", "plan.max_turns")
    assert project.run_json("config", "get", "plan.max_turns")["source"] == "default"


def test_config_get_with_key_in_two_spellings_is_rejected(project, user_config):
    user_config.write_text("[plan]\nmax_turns = 1\nmax-turns = 2\n")
    assert "config.toml:3: plan.max_turns is set twice" in get_error_text(project, "config", "get", "plan.max_turns")


def test_config_set_below_a_scalar_is_rejected(project, user_config):
    user_config.write_text("plan = 3\n")
    assert "plan is not a table" in get_error_text(project, "config", "set", "plan.max_turns", "7")


@pytest.mark.parametrize("command", [("doctor",), ("project", "list"), ("project", "show", "web")])
def test_project_with_provider_setting_reports_file_and_line(project, command):
    write_definition(project, "project", "web", config={"providers.a.base_url": "x"})
    result = project.run_cli(*command, exit_code=None)
    expected = "web.yaml:2: config: only the user's own config can set providers.a.base_url"
    assert expected in " ".join((result.stdout + result.stderr).split())
