import os
import subprocess
import sys

import pytest
from support import sample_projects

from cleveragents.core import files
from cleveragents.sandbox.dependencies import mirror

CACHE_VARIABLES = (
    *("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "PIP_CACHE_DIR", "UV_CACHE_DIR", "npm_config_cache"),
    *("pnpm_config_store_dir", "YARN_CACHE_FOLDER", "GOCACHE", "GOMODCACHE", "CARGO_HOME", "UV_PYTHON_INSTALL_DIR"),
)
DIRECTORIES = " ".join(f'"${name}"' for name in CACHE_VARIABLES) + ' "${CARGO_BUILD_BUILD_DIR%/*}"'
WRITE_MARKERS = f'set -eu; for path in {DIRECTORIES}; do mkdir -p "$path"; touch "$path/marker"; done'
LIST_MARKERS = f'for path in {DIRECTORIES}; do [ ! -e "$path/marker" ] || echo "$path"; done'
DOWNLOAD = 'mkdir -p "$XDG_CACHE_HOME/tool"; echo original > "$XDG_CACHE_HOME/tool/package"'
READ_DOWNLOAD = 'cat "$XDG_CACHE_HOME/tool/package"'


def test_command_after_command_sees_cache_entries(plan):
    plan.get_output(WRITE_MARKERS)
    assert len(plan.get_output(LIST_MARKERS).splitlines()) == len(CACHE_VARIABLES) + 1


def test_check_after_command_sees_no_cache_entry(plan):
    plan.get_output(WRITE_MARKERS)
    assert plan.run_check(LIST_MARKERS).output == ""


@pytest.mark.parametrize("network", [False, True])
def test_check_after_check_sees_no_cache_entry(plan_factory, repo, network):
    plan = plan_factory(repo, network=network)
    assert plan.run_check(WRITE_MARKERS).exit_code == 0
    assert plan.run_check(LIST_MARKERS).output == ""


@pytest.mark.parametrize("network", [False, True])
def test_command_after_other_plan_in_same_slot_sees_no_cache_entry(plan_factory, repo, network):
    first_plan = plan_factory(repo, network=network)
    first_plan.get_output(WRITE_MARKERS)
    assert plan_factory(repo, slot=first_plan.layout.slot, network=network).get_output(LIST_MARKERS) == ""


def test_setup_after_command_sees_no_cache_entry(plan_factory, repo):
    plan = plan_factory(sample_projects.commit_files(repo, {"requirements.txt": "one"}), setup=f"{LIST_MARKERS} > seen")
    plan.get_output(f"{WRITE_MARKERS}; echo two > requirements.txt")
    assert plan.get_output("cat seen") == ""
    assert len(plan.notes) == 2


def test_approved_command_after_offline_command_sees_only_its_tmpdir(plan):
    plan.get_output(WRITE_MARKERS)
    assert plan.get_output(LIST_MARKERS, network=True) == plan.get_output('echo "$TMPDIR"')


@pytest.mark.parametrize(
    "modification",
    [
        'cp -p package "$TMPDIR/times"; echo modified > package; touch -r "$TMPDIR/times" package',
        "rm package; mkdir package",
        'chmod 0 package "$PWD" "$XDG_CACHE_HOME"',
        'cd ..; rm -r tool; ln -s "$HOME" tool',
    ],
    ids=["same size and mtime", "directory", "unreadable", "symlink"],
)
def test_check_after_modified_download_sees_original(plan, modification):
    plan.get_output(DOWNLOAD, network=True)
    plan.get_output(f'set -e; cd "$XDG_CACHE_HOME/tool"; {modification}')
    assert plan.run_check(READ_DOWNLOAD).output == "original\n"


def test_command_with_network_for_whole_plan_sees_setup_downloads(plan_factory, repo):
    assert plan_factory(repo, setup=DOWNLOAD, network=True).get_output(READ_DOWNLOAD) == "original"


def test_offline_command_cannot_write_to_download_directory(plan, confining_backend):
    directory = plan.get_output(f'{DOWNLOAD}; echo "$XDG_CACHE_HOME"', network=True)
    assert plan.run_command(f"echo modified > {directory}/tool/package").exit_code != 0


def test_check_in_other_slot_resolves_absolute_path_of_setup_download(plan_factory, repo):
    setup = f'{DOWNLOAD}; ln -s "$XDG_CACHE_HOME/tool/package" link'
    plan_factory(repo, setup=setup)
    assert plan_factory(repo, setup=setup).run_check("cat link").output == "original\n"


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[]", b'{"folder": 1}', b'{"folder": "a", "origins": {}}'])
def test_start_with_corrupt_store_key_and_manifest_runs_setup_again(plan_factory, repo, content):
    first_plan = plan_factory(repo, setup=DOWNLOAD)
    first_plan.get_output("true")
    (key,) = (path for path in first_plan.layout.cache.glob("dependencies/setup-*") if not path.suffix)
    key.write_bytes(content)
    (first_plan.layout.slot / "cache-manifest.json").write_bytes(content)
    second_plan = plan_factory(repo, slot=first_plan.layout.slot, setup=DOWNLOAD)
    assert second_plan.notes == [f"Running setup: {DOWNLOAD}"]
    assert second_plan.run_check(READ_DOWNLOAD).output == "original\n"


def test_mirror_reset_with_unmodified_file_keeps_it(tmp_path):
    sources = mirror.list_files(sample_projects.write_files(tmp_path / "layer", {"directory/file": "content"}))
    cache = mirror.DirectoryMirror(tmp_path / "cache", tmp_path / "manifest", tmp_path / "trash")
    cache.reset_target(sources)
    expected_ctime = (tmp_path / "cache/directory/file").stat().st_ctime_ns
    cache.reset_target(sources)
    assert (tmp_path / "cache/directory/file").stat().st_ctime_ns == expected_ctime


def test_mirror_reset_with_symlink_over_directory_stays_in_target(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    lower = sample_projects.write_files(tmp_path / "lower", {"directory/file": "content"})
    (upper := tmp_path / "upper").mkdir()
    (upper / "directory").symlink_to(outside)
    cache = mirror.DirectoryMirror(tmp_path / "cache", tmp_path / "manifest", tmp_path / "trash")
    cache.reset_target(mirror.list_files(lower) | mirror.list_files(upper))
    assert os.listdir(outside) == []


@pytest.mark.parametrize("signal_name", ["terminate", "kill"])
def test_copy_paths_when_parent_exits_terminates_cp(tmp_path, monkeypatch, signal_name):
    os.mkfifo(fifo := tmp_path / "fifo")
    programs = sample_projects.write_files(tmp_path / "programs", {"cp": f"#!/bin/sh\nexec sleep 600 > {fifo}\n"})
    (programs / "cp").chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    script = (
        "import sys; from pathlib import Path; from cleveragents.core import signals\n"
        "from cleveragents.sandbox.dependencies import directories\n"
        "signals.install_handlers(); directories.copy_paths([Path('source')], Path(sys.argv[1]))"
    )
    argv = [sys.executable, "-c", script, files.get_state_dir()]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as parent, fifo.open("rb") as reader:
        getattr(parent, signal_name)()
        assert reader.read() == b""  # End of file: the only writer has exited.
