"""The cache directory of checks and offline commands, and the trusted layers that it is reset to.

The layers, each overriding the previous one: prebuilt dependencies, the user's Cargo downloads, the downloads of
`setup`, and those of the plan's network commands. Checks and offline commands cannot write to any of them.
"""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from cleveragents.core import files
from cleveragents.sandbox.dependencies import caches, directories, mirror, prebuild
from cleveragents.sandbox.dependencies.prebuild import BUILD_TOOLS, BuildTool, PrebuildRecipe, RecipeInputs
from cleveragents.sandbox.dependencies.provisioner import DependencyProvisioner
from cleveragents.sandbox.layout import CommandResult, SandboxLayout

MAX_PREBUILT_LAYERS = 4


@dataclass(frozen=True)
class PrebuildContext:
    command: str
    cwd: str
    list_tracked: Callable[[], list[str]]
    run_probe: Callable[[str, str], str]  # Runs a command in a directory of the worktree, and returns its output.
    run_recipe: Callable[[PrebuildRecipe], CommandResult]
    variables: Mapping[str, str]
    allows_network: bool


class SlotCache:
    def __init__(self, layout: SandboxLayout, home: Path, provisioner: DependencyProvisioner) -> None:
        self._layout = layout
        self._home = home
        self._provisioner = provisioner
        self._mirror = mirror.DirectoryMirror(layout.slot_cache, layout.slot / "cache-manifest.json", layout.trash)
        self._prebuilt_layers: dict[str, Path | None] = {}  # By name of each tool that was needed since the last reset.
        self._current_downloads: list[Path] | None = None  # None if the directory must be reset before its next use.
        self._seeded_keys: set[tuple[Path, Path | None]] = set()

    def invalidate_contents(self) -> None:
        """Discard, before the next command, everything that earlier commands wrote."""
        self._current_downloads = None

    def prepare_directory(self, context: PrebuildContext) -> None:
        """Reset the directory if it is invalid, or if the command needs prebuilt dependencies that it lacks."""
        downloads = self._provisioner.get_download_directories()
        if is_invalid := downloads != self._current_downloads:
            self._prebuilt_layers = {}
        pending_tools = [tool for tool in BUILD_TOOLS if tool.name not in self._prebuilt_layers]
        tools = [tool for tool in pending_tools if self._is_needed(tool, context.command)]
        if not is_invalid and not tools:
            return
        self.invalidate_contents()
        with self._lock_plan_downloads():
            download_files = self._list_downloads(downloads)
            sources = self._list_user_files() | download_files
            for tool in tools:
                self._prebuilt_layers[tool.name] = self._prebuild_layer(tool, context, sources, download_files)
            for layer in filter(None, self._prebuilt_layers.values()):
                sources = mirror.list_files(layer) | sources
            self._mirror.reset_target(sources)
        self._current_downloads = downloads

    def record_tool_use(self, command: str) -> None:
        """Record the tools that the check `command` ran indirectly, as `make test` does, for its next run."""
        for tool in BUILD_TOOLS:
            if tool.name not in self._prebuilt_layers and os.path.isdir(self._layout.slot_cache / tool.build_directory):
                files.write_atomically(self._get_marker_path(tool, command), b"")

    @contextmanager
    def open_plan_downloads(self) -> Iterator[Path]:
        directory = self._provisioner.create_plan_downloads()
        if (key := (directory, self._provisioner.setup_downloads)) not in self._seeded_keys:
            with self._lock_plan_downloads():
                self.seed_downloads(directory, self._provisioner.setup_downloads)
            self._seeded_keys.add(key)
        self.invalidate_contents()
        with self._lock_plan_downloads(shared=True):
            yield directory

    def seed_downloads(self, directory: Path, setup_downloads: Path | None = None) -> None:
        """Add the user's Cargo downloads and settings, and the downloads in `setup_downloads`, to `directory`."""
        sources = self._list_user_files() | self._list_downloads([setup_downloads] if setup_downloads else [])
        mirror.copy_missing_files(sources, directory)

    def _lock_plan_downloads(self, shared: bool = False) -> AbstractContextManager[object]:
        """Exclude the plan's network commands in other slots, which could swap a path for a symlink during a copy."""
        directory = self._provisioner.plan_downloads
        if not directory.is_dir():
            return nullcontext()
        return files.acquire_lock(Path(f"{directory}.lock"), timeout=math.inf, is_shared=shared) or nullcontext()

    def _list_user_files(self) -> mirror.SourceFiles:
        has_cargo_project = any(os.path.basename(path) == "Cargo.toml" for path in self._provisioner.manifests)
        return caches.list_cargo_files(self._layout, self._home) if has_cargo_project else {}

    def _list_downloads(self, directories: list[Path]) -> mirror.SourceFiles:
        sources: mirror.SourceFiles = {}
        for directory in directories:
            sources |= mirror.list_files(directory, caches.is_download)
        return sources

    def _is_needed(self, tool: BuildTool, command: str) -> bool:
        if tool.find_project_directory(self._provisioner.manifests, "") is None:
            return False
        return bool(re.search(rf"(?<![\w.-]){tool.name}\s", command)) or self._get_marker_path(tool, command).exists()

    def _get_marker_path(self, tool: BuildTool, command: str) -> Path:
        # A validation's command line names files in the temporary directory, which differ on each run.
        stable_command = re.sub(rf"{re.escape(str(self._layout.temp))}/\w+", "", command)
        return self._layout.cache / "build-tools" / f"{tool.name}-{files.hash_values(stable_command)}"

    def _prebuild_layer(
        self, tool: BuildTool, context: PrebuildContext, sources: mirror.SourceFiles, download_files: mirror.SourceFiles
    ) -> Path | None:
        """Return the layer with the project's compiled dependencies, building it if necessary. None on failure."""
        layout, tracked = self._layout, context.list_tracked()
        manifest_paths = filter(tool.manifest_pattern.fullmatch, tracked)
        manifests = {path: prebuild.read_tracked_file(layout.worktree, path) for path in manifest_paths}
        if (project := tool.find_project_directory(filter(manifests.get, manifests), context.cwd)) is None:
            return None
        probe_output = context.run_probe(tool.probe_command, project)
        inputs = RecipeInputs(
            context.command, project, probe_output, tracked, layout.worktree, layout.slot_cache, context.allows_network
        )
        if not (recipe := tool.create_recipe(inputs)):
            return None
        packages = sorted(
            (source.path, source.status.st_ctime_ns)
            for name, source in download_files.items()
            if name.startswith(f"{tool.download_directory}/") and not source.is_directory
        )
        key = [recipe.script, recipe.cwd, probe_output, manifests, packages, context.variables, context.allows_network]
        layer = layout.prebuilt / hashlib.sha256(ascii(key).encode()).hexdigest()
        with suppress(FileNotFoundError):
            os.utime(layer)
            return layer

        self._mirror.reset_target(sources)
        result = self._run_in_skeleton(recipe, manifests, context)
        if not (result.timed_out or tool.success_pattern.search(result.output)):
            return None
        layers = sorted(layout.prebuilt.glob("*"), key=os.path.getmtime, reverse=True)
        draft = layout.prebuilt / "draft"
        directories.discard_paths([draft, *layers[MAX_PREBUILT_LAYERS - 1 :]], layout.trash)
        self._mirror.move_additions(sources, draft)
        return draft.rename(layer)

    def _run_in_skeleton(
        self, recipe: PrebuildRecipe, manifests: dict[str, bytes], context: PrebuildContext
    ) -> CommandResult:
        skeleton = self._layout.skeleton
        directories.discard_paths([skeleton], self._layout.trash)
        for path, content in (recipe.create_stubs() | manifests).items():
            with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):  # The recipe then fails.
                (skeleton / path).parent.mkdir(parents=True, exist_ok=True)
                (skeleton / path).write_bytes(content)
        try:
            return context.run_recipe(recipe)
        finally:
            directories.discard_paths([skeleton], self._layout.trash)
