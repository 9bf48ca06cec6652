import pytest
from support.cli_driver import edit_file, run_command, write_file


def test_git_in_command_sees_plan_edits_as_committed(project):
    project.run_git("tag", "v1")
    project.run_plan(
        edit_file("app.py", "0", "1"),
        run_command("git status --short; git log -1 --format=%s; git diff --name-only v1 -- app.py"),
    )
    assert project.list_tool_results()[2] == "Edit app.py\napp.py\n[Exit code 0]"


@pytest.mark.parametrize("sandbox", ["auto", "off"])
def test_git_write_commands_do_not_change_user_repo(project, sandbox):
    project.write_files({"app.py": "stashed\n"})
    project.run_git("stash")
    before = project.snapshot_checkout()
    commands = [
        "git stash clear",
        "echo x >> app.py; git commit -am mine",
        "git checkout -b other",
        "git config user.name X",
        "git branch -D main",
    ]
    plan = project.run_plan([run_command(command) for command in commands], args=["--sandbox", sandbox])
    assert project.snapshot_checkout() == before
    assert project.run_git("branch", "--format=%(refname:short)").split() == [plan["branch"], "main"]
    assert all("git is read-only here" in text for text in project.list_tool_results()[1:6])
    assert project.read_blob(plan, "app.py") == b"VALUE = 0\nx\n"


def test_uncommittable_files_are_omitted_and_reported(project):
    command = "mkdir many && (cd many && seq 50000 | xargs touch); truncate -s 500M huge.bin; "
    command += "ln -s /etc away; ln -s app.py near; git init -q inner"
    plan = project.run_plan(run_command(f"{command}; echo kept > kept.txt"), run_command("true"))
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "kept.txt", "near"]
    for expected in ("many/: 50,000 new files", "huge.bin: 500 MiB", "away: a link", "inner/: a nested git repository"):
        assert expected in project.list_tool_results()[1]
    assert project.list_tool_results()[2] == "[Exit code 0]"


def test_reused_worktree_has_no_files_from_previous_plan(project):
    project.commit_files({".gitignore": "*.local\n"})
    project.run_plan(
        write_file("a.txt", "a"), run_command("touch b.local $TMPDIR/c ~/d; mkdir e; chmod 0 e; ln -s /etc f")
    )
    project.run_plan(run_command("ls -A . $TMPDIR; ls ~/d"))
    assert not {"a.txt", "b.local", "c", "e", "f"} & set(project.list_tool_results()[1].split())
    assert "No such file" in project.list_tool_results()[1]


def test_rapid_same_size_edits_are_each_committed(project):
    plan = project.run_plan([run_command(f"echo 'VALUE = {number}' > app.py") for number in range(1, 9)])
    assert project.run_git("rev-list", "--count", plan["branch"], "--", "app.py") == "9"


def test_command_duration_and_output_size_are_limited(project):
    project.run_plan(
        run_command("sleep 600", timeout=0.3),
        run_command("head -c 10000000 /dev/zero | tr '\\0' x"),
        run_command("sleep 600 & read line"),
    )
    timeout_result, large_output_result, stdin_result = project.list_tool_results()[1:4]
    assert "Stopped after 0.3 s" in timeout_result
    assert len(large_output_result) < 55_000
    assert stdin_result == "[Exit code 1]"
