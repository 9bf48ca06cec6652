"""Secrets in the user's uncommitted files reach neither the model, nor a branch, nor the object store."""

import subprocess

import pytest
from support.cli_driver import edit_file, report_done, run_command, submit_strategy
from support.fixtures import forked_project  # noqa: F401
from support.model_server import build_reply

from cleveragents.api import Client, Error
from cleveragents.core.redaction import redact_text
from cleveragents.sandbox.system_secrets import register_system_secrets

PASSWORD = "t9Xq-" + "Lw27zVbn"
TOKEN = "ghp_" + "a1B2c3D4e5" * 4
EDIT = edit_file("app.py", "0", "1")


def read_all_objects(project):
    return project.run_git("cat-file", "--batch-all-objects", "--batch")


@pytest.fixture
def included_env(project):
    project.commit_files({".gitignore": ".env\n", ".worktreeinclude": ".env\n"})
    project.write_files({".env": f"DB_HOST=db\nDB_PASSWORD={PASSWORD}\n"})


def test_run_included_env_is_redacted_and_not_copied(project, included_env):
    plan = project.run_plan(run_command("cat .env"), run_command("cp .env .env.example"), EDIT, args=["--apply"])
    assert "DB_HOST=db\nDB_PASSWORD=[REDACTED:DB_PASSWORD]" in project.list_tool_results()[1]
    assert "credential" in project.list_tool_results()[2]
    assert PASSWORD not in project.get_journal_path(plan).read_text()
    assert PASSWORD not in read_all_objects(project)


def test_run_goal_with_included_secret_is_redacted(project, included_env):
    project.run_plan(EDIT, goal=f"Log in with {PASSWORD}")
    assert PASSWORD not in read_all_objects(project)


@pytest.mark.parametrize(
    ("path", "secret", "is_staged"),
    [("notes.txt", TOKEN, False), ("notes.txt", TOKEN, True), ("README.md", TOKEN, False), (".env", PASSWORD, False)],
)
def test_run_dirty_file_with_a_secret_is_omitted_and_named(project, path, secret, is_staged):
    project.write_files({path: f"DB_PASSWORD={secret}\n", "draft.txt": "Draft\n"})
    if is_staged:
        project.run_git("add", path)
    project.server.queue_turns(submit_strategy(), EDIT, report_done(), report_done())
    assert path in project.run_cli("run", "Change the value", "--dirty").stderr
    branch = project.run_json("plan", "status")["branch"]
    assert "draft.txt" in project.list_files(branch)
    assert secret not in project.run_git("log", "--patch", branch)
    project.run_cli("plan", "apply")
    assert project.read_file(path) == f"DB_PASSWORD={secret}\n"


def test_chat_untracked_files_are_readable_and_not_stored(project):
    project.write_files({".env": f"DB_PASSWORD={PASSWORD}\n", "draft.txt": "A private draft\n"})
    project.server.queue_turns(run_command("cat .env; git show HEAD:draft.txt"), build_reply("Hello"))
    project.run_cli("session", "tell", project.run_json("session", "create")["id"], "Hello")
    assert "A private draft" in project.list_tool_results()[0]
    assert PASSWORD not in project.list_tool_results()[0]
    assert "A private draft" not in read_all_objects(project)
    assert PASSWORD not in read_all_objects(project)


def test_client_allowed_secrets_apply_to_one_repo(project, tmp_path):
    plan = project.run_plan(EDIT)
    other_root = tmp_path / "other"
    subprocess.run(["cp", "-a", project.root, other_root], check=True)
    project.write_files({"token.txt": TOKEN}, root=project.run_json("plan", "path")["path"])
    with pytest.raises(Error) as raised:
        Client(project.root).apply(plan["id"])
    label = raised.value.message.rpartition(" ")[2]
    project.write_files({".cleveragents/config.toml": f'core.allowed_secrets = "{label}"\n'}, root=other_root)
    project.run_cli("trust", "--yes", cwd=other_root)
    Client(other_root).apply(plan["id"])
    with pytest.raises(Error, match="credential"):
        Client(project.root).apply(plan["id"])


def test_register_system_secrets_npm_token_is_redacted(tmp_path):
    token = "4f1c9a7e-" + "system-77b2d0"
    (tmp_path / "npmrc").write_text(f"//registry.example.invalid/:_authToken={token}\n")
    register_system_secrets((str(tmp_path / "missing"), str(tmp_path / "npmrc")))
    assert token not in redact_text(f"The token is {token}.")


@pytest.mark.parametrize(
    ("key", "value", "is_secret"),
    [
        ("HASH_SALT", "Vb82kdQp" + "39Lz", True),
        ("CHAT_WEBHOOK_URL", "https://chat.example.com/hooks/" + "Qm28dkLw93Zp" * 2, True),
        ("ORDER_WEBHOOK", "https://shop.example.com/hooks/orders", False),
        ("CSRF_TOKEN_COOKIE", "csrftoken", False),
    ],
)
def test_run_included_env_value_is_redacted_only_if_secret(project, included_env, key, value, is_secret):
    project.write_files({".env": f"{key}={value}\n"})
    project.run_plan(run_command("cat .env"))
    assert (value not in project.list_tool_results()[1]) == is_secret
