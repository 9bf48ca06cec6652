import pytest
from support import require_programs, sample_projects
from support.sample_projects import run_program, snapshot_directory


@pytest.fixture
def registry_url(tmp_path):
    """The base URL of a server with the tarballs `first.tgz` and `second.tgz`."""
    require_programs("node", "npm")
    sample_projects.build_npm_package(tmp_path / "registry", "first", "module.exports = 1;")
    sample_projects.build_npm_package(tmp_path / "registry", "second", "module.exports = 2;")
    with sample_projects.serve_directory(tmp_path / "registry") as url:
        yield url


@pytest.mark.parametrize("manager", ["npm", "pnpm"])
def test_add_dependency_affects_only_that_plan(plan_factory, repo, registry_url, manager):
    require_programs(manager)
    add_command = f"{manager} add {'--no-audit' if manager == 'npm' else ''} {registry_url}"
    sample_projects.write_files(repo, {"package.json": {"name": "sample"}, ".gitignore": "node_modules/\n"})
    run_program(repo, *f"{add_command}/first.tgz".split())
    sample_projects.commit_files(repo)
    snapshot_before = snapshot_directory(repo / "node_modules")
    plan = plan_factory(repo, plan_id="adds")
    plan.get_output(f"{add_command}/second.tgz", network=True)
    import_command = """node -p 'require("first") + require("second")'"""
    assert plan.run_check(import_command).output == "3\n"
    assert plan_factory(repo, plan_id="adds", commit=plan.commit_files()).get_output(import_command) == "3"
    assert "Cannot find module 'second'" in plan_factory(repo).run_command(import_command).output
    assert snapshot_directory(repo / "node_modules") == snapshot_before


def test_check_after_node_modules_is_modified_uses_original(plan_factory, repo):
    require_programs("node")
    sample_projects.commit_files(repo, {"web/package.json": {}})
    sample_projects.write_files(repo, {"web/node_modules/tool/index.js": "module.exports = 'real';"})
    plan = plan_factory(repo)
    plan.run_command("echo > node_modules/tool/index.js; rm -rf node_modules/tool/; rm -rf node_modules", cwd="web")
    assert not (plan.worktree / "web/node_modules").exists()
    assert plan.run_check("""node -p 'require("tool")'""", cwd="web").output == "real\n"


def test_package_importing_workspace_never_loads_checkout_code(plan_factory, repo, backend):
    require_programs("node")
    sample_projects.commit_files(repo, {"package.json": {}, "plugin/index.js": "module.exports = 42;"})
    sample_projects.write_files(repo, {"node_modules/tool/index.js": "console.log('got', require('plugin'));"})
    (repo / "node_modules/plugin").symlink_to("../plugin")
    plan = plan_factory(repo)
    plan.break_code("plugin/index.js")
    result = plan.run_command("node node_modules/tool")
    if backend in ("bubblewrap", "off"):
        assert result.output == "got 43\n"
    else:
        assert result.exit_code != 0
        assert "your checkout" in result.denial


def test_import_of_pnpm_file_dependency_uses_plan_code(plan_factory, repo):
    require_programs("node", "pnpm")
    library_files = {"libs/my_lib/package.json": {"name": "lib"}, "libs/my_lib/index.js": "module.exports = 42;"}
    sample_projects.write_files(repo, library_files | {"package.json": {"dependencies": {"lib": "file:libs/my_lib"}}})
    run_program(sample_projects.write_files(repo, {".gitignore": "node_modules/\n"}), "pnpm", "install", "--offline")
    plan = plan_factory(sample_projects.commit_files(repo))
    plan.break_code("libs/my_lib/index.js")
    assert plan.get_output("""node -p 'require("lib")'""") == "43"


def test_committed_node_modules_is_not_provisioned(plan_factory, repo):
    plan = plan_factory(sample_projects.commit_files(repo, {"node_modules/tool/index.js": "42"}))
    plan.break_code("node_modules/tool/index.js")
    assert plan.run_check("cat node_modules/tool/index.js").output == "43"
    assert not plan.sandbox.is_provisioned_path("node_modules/tool/index.js")


def test_provision_with_symlinked_parent_writes_nothing_outside(plan_factory, repo, tmp_path):
    sample_projects.commit_files(repo, {"web/package.json": {}})
    sample_projects.write_files(repo, {"web/node_modules/tool/index.js": ""})
    outside = sample_projects.write_files(tmp_path / "outside", {"node_modules/precious": ""})
    snapshot_before = snapshot_directory(outside)
    plan = plan_factory(repo)
    plan.get_output(f"rm -rf web; ln -s {outside} web")
    plan.get_output("true", network=True)
    assert snapshot_directory(outside) == snapshot_before
