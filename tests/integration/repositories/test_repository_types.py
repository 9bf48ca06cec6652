"""The full plan lifecycle in each type of repo."""

import os
import re
import shutil
import subprocess

import pytest
from support import require_programs, skip_unavailable
from support.cli_driver import APP_SOURCE, edit_file, report_done, run_command, write_file
from support.forked import ForkedProject
from support.model_server import call_tool

EDIT = edit_file("app.py", "0", "1")
FILES = {"app.py": APP_SOURCE, "README.md": "# App\n", "src/kept.txt": "kept\n", "far/away.txt": "away\n"}


def run_lifecycle(project, **options):
    """Run a plan, resolve a conflict manually, apply, revert and run `gc`, with uncommitted changes in the checkout."""
    config = project.run_git("config", "--local", "--list")
    plan = project.run_plan(
        EDIT, run_command("git log -1 && echo new > src/new.txt"), check="test -e src/new.txt", **options
    )
    assert [change["path"] for change in plan["changes"]] == ["app.py", "src/new.txt"]
    project.commit_files({"app.py": "VALUE = 2\n"})
    project.write_files({"README.md": "mine\n"})
    code_tree, files = project.read_code_tree(), project.snapshot_checkout()[0]
    project.apply_plan(plan, exit_code=3, **options)
    project.open_worktree(plan).write_files({"app.py": "VALUE = 3\n"})
    project.apply_plan(plan, **options)
    assert (project.read_file("app.py"), project.read_file("src/new.txt")) == ("VALUE = 3\n", "new\n")
    assert (project.read_code_tree().keys(), project.list_dirty_paths()) == (
        {*code_tree, "src/new.txt"},
        [" M README.md"],
    )

    project.run_json("plan", "revert", **options)
    dirty_plan = project.run_plan(write_file("src/carried.txt", ""), args=["--dirty"], **options)
    project.apply_plan(dirty_plan, **options)
    project.run_json("plan", "revert", dirty_plan["id"], **options)
    project.run_json("gc", **options)
    assert (project.read_code_tree(), project.run_git("branch", "--list", "cleveragents/*")) == (code_tree, "")
    assert {path: item for path, item in project.snapshot_checkout()[0].items() if ".cleveragents" not in path} == files
    assert project.run_git("config", "--local", "--list") == config
    project.run_fsck()


@pytest.fixture
def project(project):
    project = ForkedProject(project.root, project.server)
    project.commit_files(FILES)
    return project


@pytest.fixture
def current_git(monkeypatch):
    if git_path := os.environ.get("TEST_CURRENT_GIT"):
        monkeypatch.setenv("PATH", f"{os.path.dirname(git_path)}:{os.environ['PATH']}")


def create_repo(project, root, *options):
    project.run_git("init", *options, root)
    project.with_root(root).commit_files(FILES)
    return project.with_root(root)


def clone_repo(project, root, *options):
    project.run_git("config", "uploadpack.allowFilter", "true")
    project.run_git("clone", *options, project.root.as_uri(), root)
    return project.with_root(root)


@pytest.mark.parametrize(
    "commands",
    [
        ["switch -c feature/x"],
        ["config core.splitIndex true", "update-index --split-index"],
        ["sparse-checkout set src"],
        ["sparse-checkout set --sparse-index src"],
        ["sparse-checkout set --no-cone /* !/far"],
        ["config feature.manyFiles true", "config worktree.useRelativePaths true", "gc"],
        ["config core.fileMode false", "config merge.conflictStyle zdiff3", "config status.showUntrackedFiles no"],
        ["config color.ui always", "config log.showSignature true", "config diff.noprefix true", "tag main"],
    ],
    ids=" and ".join,
)
def test_lifecycle_with_git_settings_succeeds(project, commands):
    for command in commands:
        project.run_git(*command.split())
    run_lifecycle(project)


@pytest.mark.parametrize(
    "options", ["--depth=1", "--filter=blob:none", "--filter=tree:0", "--filter=blob:none --sparse"]
)
def test_lifecycle_in_shallow_or_partial_clone_succeeds(project, tmp_path, options):
    clone = clone_repo(project, tmp_path / "clone", *options.split())
    if "sparse" in options:
        clone.run_git("sparse-checkout", "set", "src")
    run_lifecycle(clone)


def test_lifecycle_with_reftable_succeeds(project, tmp_path, current_git):
    if tuple(map(int, re.findall(r"\d+", project.run_git("version"))[:2])) < (2, 45):
        skip_unavailable("reftable needs git 2.45; name one in TEST_CURRENT_GIT")
    run_lifecycle(create_repo(project, tmp_path / "repo", "--ref-format=reftable"))


def test_lifecycle_in_linked_worktree_of_bare_repo_succeeds(project, tmp_path):
    clone_repo(project, tmp_path / "bare.git", "--bare").run_git("worktree", "add", tmp_path / "checkout", "main")
    run_lifecycle(project.with_root(tmp_path / "checkout"))


def test_lifecycle_with_separate_git_directory_succeeds(project, tmp_path):
    run_lifecycle(create_repo(project, tmp_path / "repo", f"--separate-git-dir={tmp_path}/elsewhere"))


def test_lifecycle_with_alternate_object_store_succeeds(project, tmp_path):
    project.run_git("clone", "--shared", project.root, tmp_path / "clone")
    run_lifecycle(project.with_root(tmp_path / "clone"))


@pytest.mark.parametrize("name", ['it\'s a "repo": é', os.fsdecode(b"caf\xe9")], ids=ascii)
def test_lifecycle_with_special_directory_name_succeeds(project, tmp_path, name):
    run_lifecycle(create_repo(project, tmp_path / name))


def test_run_and_apply_from_subdirectory_succeed(project):
    plan = project.run_plan(EDIT, check="test -e kept.txt", cwd=project.root / "src")
    project.commit_files({"other.txt": ""})
    project.apply_plan(plan, cwd=project.root / "far")
    assert (project.read_file("app.py"), project.list_dirty_paths()) == ("VALUE = 1\n", [])


def test_lifecycle_with_git_hook_variables_keeps_hook_index(project):
    shutil.copy(project.root / ".git/index", index := project.root / ".git/next-index")
    index_before = index.read_bytes()
    run_lifecycle(project, env={"GIT_DIR": ".git", "GIT_INDEX_FILE": index, "GIT_WORK_TREE": ".", "GIT_PREFIX": "src/"})
    assert index.read_bytes() == index_before


def test_apply_without_git_identity_uses_default_author(project, home):
    (home / ".gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    project.apply_plan(project.run_plan(EDIT))
    assert project.run_git("log", "-1", "--format=%an") == "CleverAgents"


def test_apply_from_detached_head_requires_into(project):
    project.run_git("switch", "--detach", "HEAD^")
    plan = project.run_plan(EDIT)
    assert (plan["base"], plan["target"]) == (project.run_git("rev-parse", "HEAD"), None)
    assert "--into" in project.apply_plan(plan, exit_code=2)["error"]["hint"]
    project.apply_plan(plan, "--into", "main")
    assert (project.run_git("show", "main:app.py"), project.list_dirty_paths()) == ("VALUE = 1", [])


@pytest.mark.parametrize(
    ("command", "error_code"),
    [("version", "not_a_repo"), ("init", "no_commits"), ("init --object-format=sha256", "unsupported_repo")],
)
def test_run_in_unsupported_repo_fails_before_writing(project, tmp_path, home, command, error_code):
    (directory := tmp_path / "folder").mkdir()
    project.run_git(*command.split(), cwd=directory)
    paths_before = [*directory.rglob("*"), *home.rglob("*")]
    assert project.run_json("run", "Anything", cwd=directory, exit_code=2)["error"]["code"] == error_code
    assert [*directory.rglob("*"), *home.rglob("*")] == paths_before


def test_run_when_branch_creation_fails_leaves_no_state(project):
    project.run_git("branch", "cleveragents")
    assert "refs/heads/cleveragents" in project.run_json("run", "Anything", exit_code=1)["error"]["message"]
    assert not list(project.root.glob(".git/cleveragents/plans/*"))


def test_apply_edit_outside_sparse_cone_does_not_check_it_out(project):
    project.run_git("sparse-checkout", "set", "--sparse-index", "src")
    project.apply_plan(project.run_plan(edit_file("far/away.txt", "away", "changed")))
    assert (project.run_git("show", "HEAD:far/away.txt"), project.list_dirty_paths()) == ("changed", [])
    assert not (project.root / "far").exists()


def test_apply_with_lfs_commits_pointers_and_checks_out_content(project):
    require_programs("git-lfs")
    project.run_git("lfs", "install", "--skip-repo")
    project.commit_files({".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n"})
    project.commit_files({"old.bin": "old\n"})
    for hook in project.root.glob(".git/hooks/*"):
        hook.unlink()
    steps = [write_file("one.bin", "one\n"), run_command("cat old.bin > two.bin; echo theirs >> old.bin")]
    plan = project.run_plan(steps, check="grep -q old two.bin")
    assert not list(project.root.glob(".git/hooks/*"))
    project.commit_files({"old.bin": "ours\n"})
    project.apply_plan(plan, "--resolve", "theirs")
    for path, content in {"one.bin": "one\n", "two.bin": "old\n", "old.bin": "old\ntheirs\n"}.items():
        assert project.read_file(path) == content
        assert project.run_git("show", f"HEAD:{path}").startswith("version https://git-lfs")
    assert project.list_dirty_paths() == []


def add_submodule(project, tmp_path):
    library = create_repo(project, tmp_path / "library")
    project.run_git("-c", "protocol.file.allow=always", "submodule", "add", library.root, "lib")
    project.run_git("commit", "-m", "Add a submodule")


def test_edit_inside_submodule_is_rejected(project, tmp_path):
    add_submodule(project, tmp_path)
    steps = [
        call_tool("read_file", path="lib/app.py"),
        write_file("lib/app.py", "x"),
        run_command("echo x > lib/app.py"),
        EDIT,
    ]
    plan = project.run_plan(steps, check="grep -q VALUE lib/app.py")
    read_result, write_result, command_result = project.list_tool_results()[1:4]
    assert "VALUE = 0" in read_result
    assert "submodule" in write_result
    assert "submodule" in command_result
    assert [change["path"] for change in plan["changes"]] == ["app.py"]


@pytest.mark.parametrize("relative_root", [".", "lib"])
def test_lifecycle_in_superproject_or_submodule_succeeds(project, tmp_path, relative_root):
    add_submodule(project, tmp_path)
    run_lifecycle(project.with_root(project.root / relative_root))


def test_apply_uses_custom_merge_driver(project):
    project.commit_files({".gitattributes": "app.py merge=joined\n"})
    project.run_git("config", "merge.joined.driver", "cat %B >> %A")
    plan = project.run_plan(EDIT)
    project.commit_files({"app.py": "VALUE = 2\n"})
    project.apply_plan(plan)
    assert project.read_file("app.py") == "VALUE = 2\nVALUE = 1\n"


def test_apply_with_eol_conversion_keeps_line_endings(project):
    project.commit_files({".gitattributes": "*.txt text eol=crlf\n", "list.txt": "a\r\nb\r\nc\r\n"})
    project.write_files({"list.txt": "mine\r\nb\r\nc\r\n"})
    project.apply_plan(project.run_plan(edit_file("list.txt", "c", "agent"), args=["--dirty"]))
    assert (project.root / "list.txt").read_bytes() == b"mine\r\nb\r\nagent\r\n"
    assert project.run_git("show", "HEAD:list.txt") == "a\nb\nagent"


@pytest.mark.parametrize("required", ["true", "false"])
def test_run_with_failing_smudge_filter_rolls_back(project, model, home, required):
    project.write_files({".git/info/attributes": "away.txt filter=broken\n"})
    for key, value in {"smudge": "echo 'No such key.' >&2; false", "clean": "cat", "required": required}.items():
        project.run_git("config", f"filter.broken.{key}", value)
    refs = project.run_git("for-each-ref")
    assert "No such key." in project.run_plan(EDIT, exit_code=1)["error"]["message"]
    assert project.run_git("for-each-ref") == refs
    assert not [*project.root.glob(".git/cleveragents/plans/*"), *home.glob(".local/state/*/repos/*/pool/*/")]


@pytest.mark.parametrize("options", [[], ["--dirty"]])
def test_included_files_are_copied_and_not_committed(project, options):
    project.commit_files({".gitignore": ".env\n.secret\n", ".worktreeinclude": ".env\nlocal.cfg\n"})
    project.write_files(files := {".env": "A=1\n", "local.cfg": "not ignored\n", ".secret": ""})
    steps = [run_command("echo B=2 >> .env; echo more >> local.cfg"), write_file(".gitignore", ""), run_command("true")]
    plan = project.run_plan(steps, check="grep -q A=1 .env && test -e local.cfg -a ! -e .secret", args=options)
    project.apply_plan(plan)
    assert project.run_git("log", "--all", "--oneline", "--", *files) == ""
    assert {path: project.read_file(path) for path in files} == files


SPECIAL_NAMES = ["a b", "it's", 'a"b', "line\nbreak", "-dash", ":(glob)*", "tab\t", "é", os.fsdecode(b"caf\xe9/\xff")]


@pytest.mark.parametrize("resolution", ["hand", "theirs", "agent", "dirty"])
def test_apply_with_special_file_names_succeeds(project, model, resolution):
    names = [f"odd/{name}" for name in SPECIAL_NAMES] + ["-top"]
    project.commit_files(dict.fromkeys(names, "a\nb\nc\n"))
    format_sed_command = "find odd ./-top -type f -exec sed -i {} {{}} +".format
    if resolution == "dirty":
        project.write_files(dict.fromkeys(names, "mine\nb\nc\n"))
    plan = project.run_plan(
        run_command(format_sed_command("s/c/agent/")),
        write_file('-new "one"', ""),
        args=["--dirty"] if resolution == "dirty" else [],
    )
    assert {change["path"] for change in plan["changes"]} == {*names, '-new "one"'}
    if resolution != "dirty":
        project.commit_files(dict.fromkeys(names, "a\nb\nuser\n"))
        assert {item["path"] for item in project.get_status(plan)["merge"]["conflicts"]} == set(names)
        project.run_cli("plan", "apply", exit_code=3)
        project.open_worktree(plan).write_files(dict.fromkeys(names, "a\nb\nagent\n"))
        model.queue_turns(run_command(format_sed_command("-E '/^([<=>]{7}|user)/d'")), report_done())
    project.run_cli("plan", "apply", *(["--resolve", resolution] if resolution in ("theirs", "agent") else []))
    assert {project.read_file(name) for name in names} == {f"{'mine' if resolution == 'dirty' else 'a'}\nb\nagent\n"}
    assert len(project.list_dirty_paths()) == (len(names) if resolution == "dirty" else 0)
    project.run_cli("gc")
    project.run_fsck()


def test_moved_repo_keeps_plans_and_worktree_edits(project, tmp_path):
    plan = project.run_plan(EDIT, check="true")
    (worktree := project.open_worktree(plan)).write_files({"hand.txt": "by hand\n"})
    moved_project = project.move_to(tmp_path / "moved")
    assert moved_project.open_worktree(plan).root == worktree.root
    moved_project.apply_plan(plan)
    moved_project.run_json("gc")
    assert (moved_project.read_file("hand.txt"), worktree.root.exists()) == ("by hand\n", False)


def test_copied_repo_does_not_modify_original_worktrees(project, tmp_path):
    plan = project.run_plan(EDIT)
    (worktree := project.open_worktree(plan)).write_files({"hand.txt": "by hand\n"})
    copy, snapshot_before = project.copy_to(tmp_path / "copy"), worktree.snapshot_checkout()
    assert copy.open_worktree(plan).root != worktree.root
    copy.apply_plan(plan)
    copy.run_json("gc", "--force")
    assert worktree.snapshot_checkout() == snapshot_before
    assert [change["path"] for change in project.apply_plan(plan)["changes"]] == ["app.py", "hand.txt"]


@pytest.mark.parametrize("deleted_directory", ["worktree", "state"])
def test_deleted_worktree_or_state_directory_is_recreated(project, home, deleted_directory):
    plan = project.run_plan(EDIT, check="true")
    (worktree := project.open_worktree(plan)).commit_files({"hand.txt": "by hand\n"})
    shutil.rmtree(worktree.root if deleted_directory == "worktree" else home / ".local/state")
    assert project.open_worktree(plan).read_file("hand.txt") == "by hand\n"
    shutil.rmtree(worktree.root)
    assert [change["path"] for change in project.apply_plan(plan)["changes"]] == ["app.py", "hand.txt"]


@pytest.mark.parametrize(
    "corrupt_command",
    ["chmod -R u+w tree; rm -r tree", "echo junk > index", "touch index.lock", "git init -q tree/src"],
)
def test_run_with_corrupt_pool_slot_repairs_it(project, home, corrupt_command):
    project.run_plan(run_command("mkdir -p ignored/deep; echo '*' > ignored/.gitignore; chmod 500 ignored"))
    (slot,) = home.glob(".local/state/*/repos/*/pool/0")
    subprocess.run(corrupt_command, shell=True, cwd=slot, check=True)
    plan = project.run_plan(EDIT, check="test -e src/kept.txt -a ! -e ignored -a ! -e src/.git")
    assert [change["path"] for change in plan["changes"]] == ["app.py"]


def test_slot_cleanup_does_not_follow_symlinks(project, tmp_path):
    other_project = create_repo(project, tmp_path / "other")
    project.run_plan(run_command(f"rm -r src && ln -s {other_project.root} src"))
    project.run_plan(EDIT, check="test -e src/kept.txt")
    assert other_project.list_dirty_paths() == []


def test_apply_fetched_plan_reruns_checks(project, tmp_path):
    plan = project.run_plan(EDIT, check="true")
    clone = clone_repo(project, tmp_path / "clone")
    clone.run_git("branch", plan["branch"], f"origin/{plan['branch']}")
    clone.apply_plan(plan)
    assert [event["passed"] for event in clone.run_json("plan", "trace") if event["type"] == "check"] == [True]
