import os
import stat
import tempfile
from pathlib import Path

import pytest

from cleveragents.sandbox import scratch


@pytest.fixture
def short_directory():
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as directory:
        yield Path(directory).resolve()


def test_tmpdir_with_long_slot_and_user_tmpdir_is_short(plan_factory, repo, tmp_path, monkeypatch):
    (long_directory := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long_directory))
    plan = plan_factory(repo, slot=long_directory / "slot")
    assert len(plan.get_output('cd "$TMPDIR"; pwd -P')) <= 44


def test_tmpdir_by_default_is_private(plan):
    assert stat.S_IMODE(plan.layout.temp.stat().st_mode) == 0o700


@pytest.mark.parametrize(("mode", "is_used"), [(0o700, True), (0o1777, True), (0o777, False)])
def test_user_tmpdir_is_used_only_if_others_cannot_rename_entries(
    plan_factory, repo, backend, short_directory, monkeypatch, mode, is_used
):
    short_directory.chmod(mode)
    monkeypatch.setenv("TMPDIR", str(short_directory))
    plan_factory(repo)
    assert bool(os.listdir(short_directory)) == (is_used and backend != "bubblewrap")


@pytest.mark.parametrize("directory", ["$TMPDIR", "$HOME"])
def test_check_after_command_or_check_sees_no_scratch_file(plan, directory):
    plan.get_output(f'touch "{directory}/built"')
    assert plan.run_check(f'test -e "{directory}/built"').exit_code == 1
    assert plan.run_check(f'touch "{directory}/built"').exit_code == 0
    assert plan.run_check(f'test -e "{directory}/built"').exit_code == 1


def test_command_after_check_keeps_its_tmpdir(plan):
    plan.get_output('echo kept > "$TMPDIR/note"')
    plan.run_check('echo replaced > "$TMPDIR/note"')
    assert plan.get_output('cat "$TMPDIR/note"') == "kept"


def test_remove_directories_with_target_replaced_by_symlink_keeps_its_files(tmp_path):
    (tmp_path / "slot").mkdir()
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/file").touch()
    (tmp_path / "agents-0123456789ab").symlink_to("documents")
    (tmp_path / "slot/tmp").symlink_to(tmp_path / "agents-0123456789ab")
    scratch.remove_directories(tmp_path / "slot")
    assert (tmp_path / "documents/file").exists()
