"""Finding the user's commit hooks and the files that they need, and copying those into a sandbox."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cleveragents.core import redaction
from cleveragents.git.objects import EXECUTABLE_MODE, SYMLINK_MODE
from cleveragents.git.process import Git
from cleveragents.git.repo import Repo
from cleveragents.git.snapshot import DEPENDENCY_DIRECTORIES, is_file
from cleveragents.sandbox.dependencies import directories, toolchains

HOOKS = ("pre-commit", "pre-merge-commit", "prepare-commit-msg", "commit-msg")
# The files of the pre-commit framework, husky and lefthook that select what a hook runs.
MANAGER_PATHS = (
    *(".pre-commit-config.yaml", ".husky", ".lefthook", ".lefthook-local"),
    *(
        f"{prefix}lefthook{suffix}.{extension}"
        for prefix in ("", ".", ".config/")
        for suffix in ("", "-local")
        for extension in ("yml", "yaml", "toml", "json", "jsonc")
    ),
)
PATH_IN_SCRIPT = re.compile(r"""(?<![^\s"'=(])(~|\$HOME"?|\$\{HOME\}"?|)(/[^\s"';|&<>()$`\0]+)""")
RELATIVE_PATH_IN_SCRIPT = re.compile(r"[\w.@+/-]{2,200}")
MAX_SCRIPT_BYTES = 256 * 1024


def get_hooks_directory(repo: Repo) -> Path:
    return Path(Git(repo.root, settings=())("rev-parse", "--path-format=absolute", "--git-path", "hooks"))


@dataclass(frozen=True)
class HookSources:
    repo: Repo

    @cached_property
    def directory(self) -> Path:
        return get_hooks_directory(self.repo)

    @property
    def scripts_directory(self) -> Path:
        """The directory of the user's own scripts. husky's generated ones in `_` run those in the parent directory."""
        return self.directory.parent if self.directory.name == "_" else self.directory

    @cached_property
    def configured_commands(self) -> dict[str, list[str]]:
        """The enabled `hook.<name>.command` values of each hook, in order. Empty if this git cannot run them."""
        config, git = self.repo.config, Git(self.repo.root, settings=())
        if not any(key.startswith("hook.") for key in config):
            return {}
        # The entries for disabled hooks and for the hooks directory are not names of a command.
        keys = {
            hook: [f"hook.{name}.command" for name in git.read_fields("hook", "list", "-z", hook, ok_codes=None)]
            for hook in HOOKS
        }
        return {hook: [config[key] for key in keys[hook] if key in config] for hook in HOOKS}

    @cached_property
    def definition_paths(self) -> list[str]:
        """The paths, relative to the checkout, that define the hooks."""
        scripts = [self.directory / hook for hook in HOOKS]
        links = [path for path in self._list_hook_files() if path.is_symlink()]
        paths = [self.scripts_directory, *scripts, *(path.resolve() for path in links if path.exists())]
        candidates = {*MANAGER_PATHS, *filter(None, map(self.get_checkout_path, paths))}
        return sorted(path for path in candidates if candidates.isdisjoint(map(str, Path(path).parents)))

    @cached_property
    def script_text(self) -> str:
        """The text of the commit hooks and their managers' config, to search for the files and keys that they name."""
        hook_directories = {self.directory, self.scripts_directory, self.repo.common_dir / "hooks"}
        texts = [command for commands in self.configured_commands.values() for command in commands]
        scripts = (path for directory in hook_directories for hook in HOOKS for path in directory.glob(f"{hook}*"))
        for path in (*scripts, *(self.repo.root / name for name in MANAGER_PATHS)):
            if path.suffix != ".sample" and path.is_file() and path.stat().st_size <= MAX_SCRIPT_BYTES:
                texts.append(os.fsdecode(directories.read_regular_file(path.resolve())))
        return "\n".join(texts)

    @cached_property
    def external_files(self) -> set[Path]:
        """The files outside the checkout that the hooks name by path, such as a hook manager or a sourced script."""
        paths = {
            Path(os.path.normpath(f"{Path.home()}{path}" if home_prefix else path))
            for home_prefix, path in PATH_IN_SCRIPT.findall(self.script_text)
        }
        return {path for path in paths if os.path.isfile(path) and self._is_external(path)}

    @cached_property
    def untracked_inputs(self) -> list[str]:
        """The untracked files of the checkout that the hooks name. A hook that cannot read one may pass wrongly."""
        words = {os.path.normpath(word.lstrip("/")) for word in RELATIVE_PATH_IN_SCRIPT.findall(self.script_text)}
        excluded_names = DEPENDENCY_DIRECTORIES.union(("..", ".git"))
        paths = {word for word in words if excluded_names.isdisjoint(word.split("/")) and is_file(self.repo.root, word)}
        return sorted(paths.difference(self.repo.git.read_fields("ls-files", "-z", "--", *paths))) if paths else []

    def register_secrets(self) -> None:
        """Register the secrets in the files that the hooks can read and other commands cannot."""
        for path in (*self.external_files, *(self.repo.root / name for name in self.untracked_inputs)):
            if path.is_file() and path.stat().st_size <= MAX_SCRIPT_BYTES:
                redaction.register_file_secrets(path.name, directories.read_regular_file(path.resolve()))

    def is_installed(self, hook: str, trees: list[str]) -> bool:
        """Return whether `hook` is in the git config, in the hooks directory, or tracked there in one of `trees`."""
        if self.configured_commands.get(hook) or os.access(self.directory / hook, os.X_OK):
            return True
        path = self.get_checkout_path(self.directory / hook)
        entries = [self.repo.objects.get_entry(tree, path) for tree in trees] if path else []
        return any(entry and entry.mode in (EXECUTABLE_MODE, SYMLINK_MODE) for entry in entries)

    def get_checkout_path(self, path: Path) -> str | None:
        """Return `path` relative to the checkout, or None if it is outside it or in the git directory."""
        if self.repo.root in path.parents and not path.is_relative_to(self.repo.common_dir):
            return str(path.relative_to(self.repo.root))
        return None

    def list_readable_paths(self) -> Iterator[Path]:
        """Yield the paths outside the repository that the hooks read."""
        links = [path.resolve() for path in self._list_hook_files() if path.is_symlink() and path.exists()]
        yield from filter(self._is_external, links)
        for path in self.external_files:
            yield path
            if (path.parent.parent / "pyvenv.cfg").is_file():
                yield from toolchains.find_installation_paths(path.parent, Path.home().resolve())

    def copy_local_definitions(self, worktree_root: Path, trees: list[str]) -> list[str]:
        """Copy the definitions and inputs that are uncommitted in the checkout, or in none of `trees`. Return them."""
        repo, copied_paths = self.repo, []
        diff_arguments = ("--name-only", "-z", "HEAD", "--", *self.definition_paths)
        modified_paths = repo.git.read_fields("diff", *diff_arguments, ok_codes=None)
        paths = dict.fromkeys([*self.definition_paths, *self.untracked_inputs])
        for source in (file for path in paths for file in _list_files(repo.root / path)):
            path = str(source.relative_to(repo.root))
            destination = worktree_root / path
            is_tracked = any(repo.objects.get_entry(tree, path) for tree in trees)
            is_local = path in modified_paths if is_tracked else not os.path.lexists(destination)
            # The plan may have put a symlink or a file at a parent of `destination`, or a directory at `destination`.
            is_blocked = not directories.is_real_path(destination.parent) or any(map(Path.is_file, destination.parents))
            if is_local and not is_blocked and not destination.is_dir(follow_symlinks=False):
                destination.unlink(missing_ok=True)
                self.copy_hook_files(source, destination, worktree_root)
                copied_paths.append(path)
        return copied_paths

    def copy_hook_files(self, source: Path, destination: Path, worktree_root: Path) -> None:
        """Copy a file or directory. A symlink stays one, since a script may resolve it to find its sibling files."""
        if not source.exists():
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink() and (path := self.get_checkout_path(source.resolve())):
            destination.symlink_to(worktree_root / path)
        elif source.is_symlink() and self._is_external(source.resolve()):
            destination.symlink_to(source.resolve())
        elif source.is_dir():
            for child in source.iterdir():
                if child.name != ".git":  # The config of a clone can contain credentials.
                    self.copy_hook_files(child, destination / child.name, worktree_root)
        elif source.is_file():
            shutil.copy2(source, destination)

    def _list_hook_files(self) -> Iterator[Path]:
        yield from _list_files(self.repo.common_dir / "hooks")
        if self.directory.is_dir() and self.directory != self.repo.root:
            yield from _list_files(self.directory)

    def _is_external(self, path: Path) -> bool:
        return not path.is_relative_to(self.repo.root) and not path.is_relative_to(self.repo.common_dir)


def _list_files(path: Path) -> Iterator[Path]:
    """Yield the files and symlinks at or below `path`."""
    if path.is_dir(follow_symlinks=False):
        for child in path.iterdir():
            if child.name != ".git":
                yield from _list_files(child)
    elif os.path.lexists(path):
        yield path
