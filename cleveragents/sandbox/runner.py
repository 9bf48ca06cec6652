"""Confined execution of commands and checks in a plan's worktree, with the project's dependencies provisioned."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path
lazy import tempfile

from cleveragents.core import files
from cleveragents.core.errors import EXIT_USAGE, Error, SetupFailedError
from cleveragents.sandbox import scratch
from cleveragents.sandbox.backends import access, denials
from cleveragents.sandbox.backends.access import AccessPolicy, is_within, is_within_any, resolve_exposed_paths
from cleveragents.sandbox.backends.launch import find_missing_requirement, launch_command
from cleveragents.sandbox.dependencies import caches, directories, python, settings, toolchains
from cleveragents.sandbox.dependencies.prebuild import PrebuildRecipe
from cleveragents.sandbox.dependencies.provisioner import SETUP_TIMEOUT_SECONDS, BaseCommit, DependencyProvisioner
from cleveragents.sandbox.dependencies.slot_cache import PrebuildContext, SlotCache
from cleveragents.sandbox.layout import CommandResult, SandboxLayout

BACKENDS = ("bubblewrap", "landlock", "seatbelt")
TIMEOUT_EXIT_CODE = 124
PROBE_TIMEOUT_SECONDS = 30

type Variables = Mapping[str, str]
type CachePaths = tuple[Path, Path]  # The cache directories for downloads and for builds.


def choose_backend() -> str | None:
    """Return the strongest backend that passes `probe_backend`, or None."""
    names = ("seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "landlock")
    return next((name for name in names if probe_backend(name) is None), None)


def probe_backend(name: str) -> str | None:
    """Return None if backend `name` runs a command and blocks its write outside the sandbox, or else the reason."""
    if name not in BACKENDS:
        return None if name == "off" else f"there is no sandbox called {name}"
    if reason := find_missing_requirement(name):
        return reason

    with tempfile.TemporaryDirectory(prefix="cleveragents-probe-") as directory:
        inside, outside = Path(directory).resolve() / "inside", Path(directory).resolve() / "outside"
        inside.mkdir()
        outside.mkdir()
        system_paths = resolve_exposed_paths(access.SYSTEM_PATHS, hidden=())
        symlinks = _select_symlinks(system_paths)
        policy = AccessPolicy([*system_paths.values(), outside], [inside], inside, symlinks=symlinks)
        command = ": > ../outside/file; : > file"
        exit_code, output = launch_command(name, policy, command, inside, {}, PROBE_TIMEOUT_SECONDS)
        if exit_code != 0 or not (inside / "file").exists():
            return output.strip() or "the probe command failed"
        return "a write outside the sandbox succeeded" if (outside / "file").exists() else None


class Sandbox:
    """Runs confined commands. Packages installed with network access are shared only within one `plan_id`."""

    def __init__(
        self,
        backend: str,
        layout: SandboxLayout,
        *,
        plan_id: str = "",
        network: bool = False,
        setup: str | None = None,
        pass_env: Sequence[str] = (),
        readable: Sequence[Path] = (),
        on_note: Callable[[str], None] = lambda note: None,
        base: BaseCommit | None = None,
    ) -> None:
        if backend not in (*BACKENDS, "off"):
            raise Error("unknown_sandbox", f"There is no sandbox called {backend}.", "Use `auto` or `off`.", EXIT_USAGE)
        self.backend = backend
        self._layout = SandboxLayout(*(path.resolve() for path in astuple(layout)))
        self._allows_network = network
        self._pass_env = pass_env
        self._extra_readable_paths = readable
        self._provisioner = DependencyProvisioner(
            self._layout, plan_id or os.urandom(8).hex(), setup, self._run_setup, on_note, base or BaseCommit()
        )
        self._should_copy_packages = network or backend == "off"  # Unconfined, a write could follow a package symlink.
        self._is_provisioned = False
        self._has_git_file = True
        self._home = Path.home().resolve()
        self._cache = SlotCache(self._layout, self._home, self._provisioner)
        self._is_in_check = False
        self._list_tracked: Callable[[], list[str]] = list
        self._on_note = on_note
        self._home_files: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._exposed_paths: dict[Path, Path] = {}
        scratch.remove_directories(self._layout.slot)
        scratch.create_temp_directory(self._layout, backend)

    def provision_worktree(self, list_tracked: Callable[[], list[str]]) -> None:
        """Add the dependencies to a clean worktree, discarding the changes that earlier commands made to them."""
        self._list_tracked = list_tracked
        paths = [] if self._is_provisioned else list_tracked()
        if not self._is_provisioned:
            self._discover_environment(paths)
        self._reset_home()
        self._restore_git_file()
        self._provisioner.provision_worktree(list_tracked, copy=self._should_copy_packages)
        # bubblewrap maps the checkout's path to the worktree, so no import can resolve to the checkout.
        if not self._is_provisioned and self.backend != "bubblewrap" and self._provisioner.has_python_manifest():
            self._redirect_imports(paths)
        self._is_provisioned = True

    @contextmanager
    def isolate_check(self) -> Iterator[None]:
        """Run the block's commands with a new temporary directory and HOME, and no cache entries of earlier commands.

        Commands in one block share those directories, and `layout.temp` is the new one until the block ends. The caller
        resets the worktree. `provision_worktree` may be called before or inside the block.
        """
        was_in_check, self._is_in_check = self._is_in_check, True
        self._cache.invalidate_contents()
        try:
            with self._replace_scratch_directories():
                yield
        finally:
            self._is_in_check = was_in_check

    def depends_on_plan(self) -> bool:
        """Return whether a check's result may depend on this plan's packages or permissions, besides the commit."""
        return self._allows_network or self.backend == "off" or self._provisioner.has_plan_packages()

    @contextmanager
    def _replace_scratch_directories(self) -> Iterator[None]:
        with scratch.replace_directories(self._layout, self.backend):
            self._reset_home()
            yield

    def _reset_home(self) -> None:
        directories.discard_paths([self._layout.home], self._layout.trash)
        settings.create_home(self._layout.home, self._home, self._home_files)

    @contextmanager
    def replace_git_file(self) -> Iterator[Path]:
        """Remove the worktree's `.git` file and yield its path. Commands in the block may write a directory there."""
        (path := self._layout.worktree / ".git").unlink()
        self._has_git_file = False
        try:
            yield path
        finally:
            self._has_git_file = True
            self._restore_git_file()

    def is_provisioned_path(self, path: str) -> bool:
        return is_within_any(path, self._provisioner.provisioned_paths)

    def run_command(
        self,
        command: str,
        *,
        cwd: str = "",
        timeout: float,
        writable: bool = True,
        network: bool = False,
        env: Variables = {},
    ) -> CommandResult:
        assert self._is_provisioned, "provision_worktree() must be called first"
        cwd = self._resolve_cwd(cwd)
        network = network or self._allows_network
        may_install = writable and network
        # An approved command starts from clean dependency directories, so that only its own changes are saved.
        needs_reset = may_install and not self._allows_network
        self._provisioner.refresh_layers(copy=self._should_copy_packages or may_install, force=needs_reset)
        if network and not self._is_in_check:
            return self._run_with_network(command, cwd, timeout, writable, env)
        run_recipe = partial(self._run_recipe, cwd=cwd, timeout=timeout)
        context = PrebuildContext(
            command, cwd, self._list_tracked, self._run_probe, run_recipe, self._variables, self._allows_network
        )
        self._cache.prepare_directory(context)
        cache = self._layout.slot_cache
        result = self._execute_command(command, cwd, timeout, writable, network, env, (cache, cache))
        if self._is_in_check:
            self._cache.record_tool_use(command)
        return result

    def _run_with_network(
        self, command: str, cwd: str, timeout: float, writable: bool, env: Variables
    ) -> CommandResult:
        """Run `command` with caches that no offline command can write to, and save the packages that it installs."""
        if not self._allows_network:  # An offline command may have changed an installer's settings.
            self._reset_home()
        fingerprints = self._provisioner.get_install_fingerprints(cwd) if writable else None
        with self._cache.open_plan_downloads() as downloads:
            cache_directories = downloads, self._layout.network_builds
            result = self._execute_command(command, cwd, timeout, writable, True, env, cache_directories)
        if fingerprints is not None and not result.timed_out:
            self._provisioner.save_installs(fingerprints)
        return result

    def _run_probe(self, command: str, cwd: str = "") -> str:
        """Return the output of a read-only command that gets empty caches, and whose writes are all discarded."""
        with self._replace_scratch_directories():
            cache = self._layout.home / ".cache"
            # The build directories keep their real paths, which `cargo metadata` reports. They are not writable.
            env = caches.get_directory_variables(cache, self._layout.slot_cache, self._home)
            return self._execute_command(command, cwd, PROBE_TIMEOUT_SECONDS, False, False, env, (cache, cache)).output

    def _run_recipe(self, recipe: PrebuildRecipe, cwd: str, timeout: float) -> CommandResult:
        """Run `recipe` in the skeleton, with the environment of a command in `cwd` and no access to the worktree."""
        layout = self._layout
        self._on_note("Compiling the dependencies, for reuse by later commands and checks")
        with self._replace_scratch_directories():
            temp = layout.temp.resolve()
            policy = AccessPolicy(
                readable=[*self._exposed_paths.values(), *self._provisioner.get_download_directories()],
                writable=[temp, layout.home, layout.slot_cache, layout.skeleton],
                temp=temp,
                allows_network=self._allows_network,
                symlinks=_select_symlinks(self._exposed_paths),
            )
            environment = self._build_environment(cwd, self._allows_network, (layout.slot_cache, layout.slot_cache))
            directory = layout.skeleton / recipe.cwd
            exit_code, output = launch_command(self.backend, policy, recipe.script, directory, environment, timeout)
        return CommandResult(TIMEOUT_EXIT_CODE if exit_code is None else exit_code, output, timed_out=exit_code is None)

    def _resolve_cwd(self, cwd: str) -> str:
        directory = Path(os.path.realpath(self._layout.worktree / cwd))
        if not (is_within(directory, self._layout.worktree) and directory.is_dir()):
            hint = "Use a committed directory, relative to the repo root."
            raise Error("no_such_folder", f"{cwd} is not a directory in the plan's worktree.", hint)
        return "/".join(directory.relative_to(self._layout.worktree).parts)

    def _execute_command(
        self, command: str, cwd: str, timeout: float, writable: bool, network: bool, env: Variables, cache: CachePaths
    ) -> CommandResult:
        layout = self._layout
        for directory in cache:
            directory.mkdir(parents=True, exist_ok=True)
        temp = layout.temp.resolve()
        readable_paths = [*self._exposed_paths.values(), *self._provisioner.list_store_directories()]
        writable_paths = [temp, layout.home, *dict.fromkeys(cache)]
        policy = AccessPolicy(
            readable=readable_paths if writable else [*readable_paths, layout.worktree],
            writable=[*writable_paths, layout.worktree] if writable else writable_paths,
            temp=temp,
            allows_network=network,
            symlinks=_select_symlinks(self._exposed_paths),
            protected=[layout.worktree / ".git"] if writable and self._has_git_file else [],
            path_redirect=(layout.checkout, layout.worktree),
        )
        env = self._build_environment(cwd, network, cache) | dict(env)
        try:
            exit_code, output = launch_command(self.backend, policy, command, layout.worktree / cwd, env, timeout)
        finally:
            self._restore_git_file()
        if exit_code is None:
            return CommandResult(TIMEOUT_EXIT_CODE, output, timed_out=True)
        if exit_code == 0 or self.backend == "off":
            return CommandResult(exit_code, output, timed_out=False)
        network_note = denials.build_network_note(output, network=network)
        denial = denials.detect_denial(self.backend, output, str(layout.checkout), network=network)
        return CommandResult(exit_code, output + network_note, timed_out=False, denial=denial)

    def _build_environment(self, cwd: str, network: bool, cache: CachePaths) -> dict[str, str]:
        """Return a command's variables. PATH starts with the dependency directories, the nearest to `cwd` first."""
        worktree = self._layout.worktree
        ancestors = [worktree / path for path in (Path(cwd), *Path(cwd).parents)]
        virtualenvs = [worktree / path for path in self._provisioner.list_virtualenvs()]
        virtualenvs.sort(key=lambda path: ancestors.index(path.parent) if path.parent in ancestors else len(ancestors))
        bin_paths = [*(path / "bin" for path in virtualenvs), *(path / "node_modules/.bin" for path in ancestors)]
        environment = caches.get_directory_variables(*cache, self._home)
        environment["TMPDIR"] = "/tmp" if self.backend == "bubblewrap" else str(self._layout.temp.resolve())
        environment["XDG_RUNTIME_DIR"] = environment["TMPDIR"]  # pnpm 12 otherwise locks its store in /tmp.
        environment |= self._variables | {"PATH": ":".join([*map(str, bin_paths), self._variables["PATH"]])}
        if virtualenvs:
            environment["VIRTUAL_ENV"] = str(virtualenvs[0])
            if not network:  # uv does not detect overlaid packages, so `uv run` would try to download them.
                environment["UV_NO_SYNC"] = "1"
        return environment

    def _discover_environment(self, tracked_paths: list[str]) -> None:
        layout, home = self._layout, self._home
        self._provisioner.discover_dependencies(tracked_paths)
        self._home_files = settings.read_config_files(home)
        self._home_files[".config/pnpm/rc"] = self._home_files.get(".config/pnpm/rc", "") + caches.PNPM_CONFIG
        variables = settings.build_base_environment() | caches.get_variables(layout, home, self._home_files)
        variables |= {"HOME": str(layout.home), "PATH": os.environ.get("PATH", os.defpath)}
        variables |= {name: os.environ[name] for name in self._pass_env if name in os.environ}
        for name in variables.keys() & {"PATH", "PYTHONPATH", "NODE_PATH"}:
            variables[name] = ":".join(map(self._map_to_worktree, variables[name].split(":")))
        self._variables = variables

        objects = _list_object_directories(layout.common_dir / "objects")
        files.write_atomically(layout.git_view / "objects/info/alternates", bytes(objects[0]) + b"\n")
        private = [layout.checkout, layout.common_dir, layout.slot, layout.cache, files.get_state_dir()]
        tools = [*toolchains.find_toolchain_paths(home), *caches.list_user_download_paths(home)]
        tools += settings.find_referenced_paths(variables, self._home_files)
        if self.backend != "bubblewrap":
            tools += [parent / name for parent in layout.slot.parents for name in settings.ANCESTOR_CONFIG_FILES]
        candidates = resolve_exposed_paths([*access.SYSTEM_PATHS, *tools], hidden=[*private, home])
        # The checkout's ignored files stay hidden even if they are on PATH, unless the repo is the home directory.
        denied = [path for path in private if not is_within(home, path)]
        exposed = {path: target for path, target in candidates.items() if not is_within_any(target, denied)}
        required_paths = [*self._provisioner.find_required_paths(home), *objects, layout.git_view]
        exposed |= resolve_exposed_paths(required_paths, hidden=[*private, home])
        extra_paths = (path.expanduser().absolute() for path in self._extra_readable_paths)
        exposed |= resolve_exposed_paths(extra_paths, hidden=private)
        self._exposed_paths = _remove_covered_paths(exposed)

    def _map_to_worktree(self, path: str) -> str:
        """Return the worktree's equivalent of the search path entry `path`, if it resolves into the checkout."""
        checkout = self._layout.checkout
        if not os.path.isabs(path) or not is_within(real_path := os.path.realpath(path), checkout):
            return path
        worktree_path = self._layout.worktree / os.path.relpath(real_path, checkout)
        return path if is_within(self._home, checkout) and not worktree_path.exists() else str(worktree_path)

    def _restore_git_file(self) -> None:
        """Rewrite the worktree's `.git` file if it changed. Landlock cannot protect a file in a writable directory."""
        if not self._has_git_file:
            return
        path, content = self._layout.worktree / ".git", b"gitdir: " + bytes(self._layout.git_view) + b"\n"
        has_expected_size = os.path.isfile(path) and path.lstat().st_size == len(content)
        if not (has_expected_size and directories.read_regular_file(path) == content):
            self._layout.worktree.chmod(0o755)
            directories.discard_paths([path], self._layout.trash)
            directories.replace_file(path, content)

    def _run_setup(self, command: str, downloads: Path) -> None:
        """Run `command` with new caches, since its result is shared with other plans."""
        self._cache.seed_downloads(downloads)
        with self._replace_scratch_directories():
            cache_directories = downloads, self._layout.home / ".builds"
            result = self._execute_command(command, "", SETUP_TIMEOUT_SECONDS, True, True, {}, cache_directories)
        if result.exit_code:
            outcome = "timed out" if result.timed_out else f"failed with exit code {result.exit_code}"
            hint = result.denial or "Fix `sandbox.setup`, or the manifests and lock files that it reads."
            raise SetupFailedError(f"Setup (`{command}`) {outcome}:\n{result.output.rstrip()}", hint)

    def _redirect_imports(self, tracked_paths: list[str]) -> None:
        """Redirect checkout imports with PYTHONPATH. This covers editable installs outside a virtualenv (conda)."""

        def probe_imports(interpreter: str) -> tuple[list[str], list[str]]:
            output = self._run_probe(python.build_probe_command(interpreter, tracked_paths))
            return python.find_checkout_imports(output, self._layout.checkout, self._layout.worktree)

        for interpreter in [f"./{path}/bin/python" for path in self._provisioner.list_virtualenvs()] or ["python3"]:
            paths, _ = probe_imports(interpreter)
            if paths:
                self._variables["PYTHONPATH"] = ":".join(filter(None, [*paths, self._variables.get("PYTHONPATH")]))
                _, package_names = probe_imports(interpreter)
                if package_names:
                    raise python.create_checkout_import_error(package_names)


def _select_symlinks(exposed_paths: dict[Path, Path]) -> dict[Path, Path]:
    return {name: real_path for name, real_path in exposed_paths.items() if name != real_path}


def _remove_covered_paths(exposed_paths: dict[Path, Path]) -> dict[Path, Path]:
    roots = access.select_outermost_paths(exposed_paths.values())
    links = {path: target for path, target in _select_symlinks(exposed_paths).items() if not is_within_any(path, roots)}
    return {path: path for path in roots} | links


def _list_object_directories(objects_directory: Path) -> list[Path]:
    """Return `objects_directory` and its transitive alternates."""
    paths = [objects_directory]
    for path in paths:
        for line in settings.read_text_or_empty(path / "info/alternates").splitlines():
            if line and not line.startswith("#") and (alternate := Path(os.path.normpath(path / line))) not in paths:
                paths.append(alternate)
    return paths
