import hashlib
import json
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import require_programs, sample_projects
from support.sample_projects import CARGO_SOURCE_PATH, run_program, snapshot_directory


@pytest.fixture
def rustup(monkeypatch, outer_environment):
    monkeypatch.setenv("RUSTUP_HOME", sample_projects.get_rustup_home(outer_environment))


def test_cargo_build_in_two_plans_uses_each_plans_source(plan_factory, tmp_path, rustup):
    checkout = sample_projects.create_cargo_project(tmp_path / "repo")
    edited, unedited = plan_factory(checkout), plan_factory(checkout)
    edited.break_code(CARGO_SOURCE_PATH)
    build_and_run = "cargo build -q && target/debug/sample"
    assert (edited.get_output(build_and_run), unedited.get_output(build_and_run)) == ("43", "42")
    assert "1 failed" in edited.run_check("cargo test -q").output
    assert plan_factory(checkout, slot=edited.layout.slot).get_output(build_and_run) == "42"
    assert not (checkout / "target").exists()


@pytest.fixture
def crate_registry(tmp_path, home, rustup):
    """Serve the crate `seven`, and make that registry the user's default."""
    registry_directory = tmp_path / "registry"
    sources = {
        "Cargo.toml": '[package]\nname = "seven"\nversion = "1.0.0"\n',
        "src/lib.rs": "pub const VALUE: u32 = 7;\n",
    }
    checksum = hashlib.sha256(
        sample_projects.build_tarball(registry_directory / "seven.crate", "seven-1.0.0", sources).read_bytes()
    ).hexdigest()
    with sample_projects.serve_directory(registry_directory) as url:
        release = {"name": "seven", "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum}
        sample_projects.write_files(
            registry_directory, {"config.json": {"dl": url + "/{crate}.crate"}, "se/ve/seven": json.dumps(release)}
        )
        config = f'[source.crates-io]\nreplace-with = "local"\n[source.local]\nregistry = "sparse+{url}/"\n'
        sample_projects.write_files(home, {".cargo/config.toml": config})
        yield


@pytest.fixture
def cargo_checkout(tmp_path, crate_registry):
    """A project whose program prints 7, from a crate that the user has downloaded."""
    checkout = sample_projects.create_cargo_project(tmp_path / "repo", 'seven = "1"\n')
    sample_projects.write_files(checkout, {CARGO_SOURCE_PATH: 'fn main() { println!("{}", seven::VALUE); }\n'})
    run_program(checkout, "cargo", "fetch")
    return sample_projects.commit_files(checkout)


@pytest.fixture
def go_checkout(repo, tmp_path, monkeypatch):
    """A project whose program prints 7, from a module that the user has downloaded."""
    require_programs("go")
    module = "example.invalid/seven"
    versions = sample_projects.write_files(tmp_path / "proxy" / module / "@v", {"v1.0.0.mod": f"module {module}\n"})
    sample_projects.write_files(versions, {"v1.0.0.info": {"Version": "v1.0.0"}})
    with zipfile.ZipFile(versions / "v1.0.0.zip", "w") as archive:
        archive.writestr(f"{module}@v1.0.0/seven.go", "package seven\n\nconst Value = 7\n")
    main = f'package main\n\nimport "{module}"\n\nfunc main() {{ println(seven.Value) }}\n'
    sample_projects.write_files(
        repo, {"go.mod": f"module sample\n\ngo 1.19\n\nrequire {module} v1.0.0\n", "main.go": main}
    )
    with sample_projects.serve_directory(tmp_path / "proxy") as url:
        for name, value in {"GOPROXY": url, "GOSUMDB": "off", "GOFLAGS": "-modcacherw"}.items():
            monkeypatch.setenv(name, value)
        run_program(repo, "go", "mod", "tidy")
        yield sample_projects.commit_files(repo)


@dataclass(frozen=True)
class Toolchain:
    checkout: Path
    user_downloads: Path
    fetch_command: str
    run_command: str  # Offline. Its last line of output is the dependency's value.
    verbose_build_command: str
    compiled_message: str  # Part of that command's output if it compiles the dependency.
    unpacked_source: str  # A shell pattern.


@pytest.fixture(params=["cargo", "go"])
def toolchain(request, home):
    checkout = request.getfixturevalue(f"{request.param}_checkout")
    if request.param == "cargo":
        source = '"$CARGO_HOME"/registry/src/*/seven-1.0.0/src/lib.rs'
        commands = ("cargo fetch", "cargo run -q --offline", "cargo build --offline")
        return Toolchain(checkout, home / ".cargo/registry", *commands, "Compiling seven", source)
    source = '"$GOMODCACHE"/example.invalid/seven@v1.0.0/seven.go'
    commands = ("go mod download", "go run .", "go build -v -o /dev/null .")
    return Toolchain(checkout, home / "go", *commands, "example.invalid/seven", source)


def get_last_line(result):
    return result.output.splitlines()[-1]


def require_build_directory(plan, toolchain):
    if toolchain.fetch_command == "cargo fetch":
        version = plan.get_output("cargo --version").split()[1]
        if tuple(map(int, version.split(".")[:2])) < (1, 91):
            pytest.skip("needs Cargo 1.91")


def count_prebuilds(plan):
    return sum(note.startswith("Compiling the dependencies") for note in plan.notes)


def test_check_with_user_downloads_works_offline_without_changing_them(plan_factory, toolchain):
    snapshot_before = snapshot_directory(toolchain.user_downloads)
    assert get_last_line(plan_factory(toolchain.checkout).run_check(toolchain.run_command)) == "7"
    assert snapshot_directory(toolchain.user_downloads) == snapshot_before


def test_check_in_later_plan_reuses_prebuilt_dependencies(plan_factory, toolchain):
    first_plan = plan_factory(toolchain.checkout)
    require_build_directory(first_plan, toolchain)
    first_plan.run_check(toolchain.verbose_build_command)
    second_plan = plan_factory(toolchain.checkout, slot=first_plan.layout.slot)
    result = second_plan.run_check(toolchain.verbose_build_command)
    assert result.exit_code == 0
    assert toolchain.compiled_message not in result.output
    assert count_prebuilds(second_plan) == 0


def test_check_with_indirect_build_uses_prebuild_on_second_run(plan_factory, toolchain, confining_backend):
    plan = plan_factory(sample_projects.commit_files(toolchain.checkout, {"build.sh": toolchain.verbose_build_command}))
    assert toolchain.compiled_message in plan.run_check("sh build.sh").output
    require_build_directory(plan, toolchain)
    assert toolchain.compiled_message not in plan.run_check("sh build.sh").output


@pytest.mark.parametrize("network", [False, True], ids=["offline", "approved"])
def test_check_after_edit_of_unpacked_dependency_uses_original(plan_factory, toolchain, confining_backend, network):
    plan = plan_factory(toolchain.checkout)
    edit = f"""for file in {toolchain.unpacked_source}; do chmod u+w "$file"
        source=$(sed s/7/8/ "$file"); echo "$source" > "$file"; done"""
    rebuild = f"cargo clean -q 2>/dev/null; {toolchain.run_command}"
    assert plan.get_output(f"{toolchain.run_command}; {edit}; {rebuild}", network=network).endswith("8")
    assert get_last_line(plan.run_check(toolchain.run_command)) == "7"


def test_check_with_approved_download_works_offline_in_that_plan_only(plan_factory, toolchain, confining_backend):
    shutil.rmtree(toolchain.user_downloads)
    plan_factory(toolchain.checkout, plan_id="downloads").get_output(toolchain.fetch_command, network=True)
    assert get_last_line(plan_factory(toolchain.checkout, plan_id="downloads").run_check(toolchain.run_command)) == "7"
    assert plan_factory(toolchain.checkout, plan_id="other").run_check(toolchain.run_command).exit_code != 0


def test_check_with_setup_download_works_offline_in_every_plan(plan_factory, toolchain, confining_backend):
    shutil.rmtree(toolchain.user_downloads)
    plan_factory(toolchain.checkout, setup=toolchain.fetch_command)
    plan = plan_factory(toolchain.checkout, setup=toolchain.fetch_command)
    assert plan.notes == []
    assert get_last_line(plan.run_check(toolchain.run_command)) == "7"


@pytest.mark.parametrize("network", [False, True], ids=["offline", "network"])
def test_check_after_command_configures_cargo_runner_fails(plan_factory, tmp_path, rustup, network):
    plan = plan_factory(sample_projects.create_cargo_project(tmp_path / "repo"), network=network)
    plan.break_code(CARGO_SOURCE_PATH)
    configure = """printf '[target."cfg(all())"]\\nrunner = "true"\\n' > "$CARGO_HOME/config.toml" """
    plan.get_output(f'mkdir -p "$CARGO_HOME"; {configure}; cargo test')
    assert "1 failed" in plan.run_check("cargo test").output


def test_check_after_cargo_config_change_rebuilds_dependencies(plan_factory, cargo_checkout, confining_backend):
    plan = plan_factory(cargo_checkout)
    if "build_directory" not in plan.get_output("cargo metadata --no-deps --format-version 1"):
        pytest.skip("needs Cargo 1.91")
    plan.run_check("cargo build --offline")
    prebuild_count = count_prebuilds(plan)
    plan.commit_files({".cargo/config.toml": "[env]\nSAMPLE = '1'\n"})
    plan.run_check("cargo build --offline")
    assert count_prebuilds(plan) == prebuild_count + 1
