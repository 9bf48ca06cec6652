"""Recipes that compile a project's dependencies without its code, so that checks of different commits can share them.

A recipe runs in a skeleton: the commit's manifests, and stubs instead of its sources. The worktree is not readable.
"""

import json
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from cleveragents.sandbox.backends.access import is_within
from cleveragents.sandbox.dependencies import directories

GO_BUILD_DIRECTORY, CARGO_BUILD_DIRECTORY = "go-build", "cargo-build"

GO_IMPORT_DECLARATION = re.compile(rb"(?ms)^import\s*(\(.*?^\)|[^\n]*)")
GO_IMPORT_PATH = re.compile(rb'"(\w[\w~+-]*(?:[./][\w~+-]+)*)"')
GO_OPTIONS = re.compile(r"(?<!\S)-(?:race|trimpath|tags[= ][\w,.]+)(?!\S)")
# The project's own packages are absent from the skeleton, so `go list` drops them.
GO_SCRIPT = """\
{{ echo 'package prebuild'
  xargs go list -e {options} -f '{template}' < imports.txt
}} > imports_test.go
go test -exec=true {options} .
"""
GO_LIST_TEMPLATE = '{{if not (or .Error .DepsErrors (eq .Name "main"))}}import _ "{{.ImportPath}}"{{end}}'

CARGO_INVOCATION = re.compile(r"\bcargo\s+(\+[\w.-]+\s+)?(build|test|run|nextest|check|clippy)\b([^;&|\n]*)")
CARGO_OPTIONS = re.compile(
    r"(?<!\S)(?:--(?:workspace|all|release|all-features|no-default-features)"
    r"|(?:--(?:features|package|exclude|target)[= ]|-[pF] )(?:[\w,./-]+|\"[\w,./ -]+\"|'[\w,./ -]+'))(?!\S)"
)
# A stub must fail to compile: Cargo would otherwise reuse its artifact for the real, older source file.
CARGO_STUB = b'compile_error!("stub");\n'


@dataclass(frozen=True)
class PrebuildRecipe:
    script: str
    cwd: str
    create_stubs: Callable[[], dict[str, bytes]]  # They select third-party code to compile, and contain no other.


@dataclass(frozen=True)
class RecipeInputs:
    command: str  # The command that needs the dependencies. Its build options are copied.
    project_directory: str
    probe_output: str
    tracked_paths: list[str]
    worktree: Path
    cache: Path
    allows_network: bool


@dataclass(frozen=True)
class BuildTool:
    name: str
    project_manifest: str
    manifest_pattern: re.Pattern[str]
    build_directory: str
    download_directory: str
    probe_command: str  # Runs in the worktree. Its output is part of the cache key.
    success_pattern: re.Pattern[str]  # Matches the output of a recipe that reached the compilation.
    create_recipe: Callable[[RecipeInputs], PrebuildRecipe | None]

    def find_project_directory(self, manifests: Iterable[str], cwd: str) -> str | None:
        """Return the innermost project that contains `cwd`, or else the outermost one."""
        projects = [posixpath.dirname(path) for path in manifests if posixpath.basename(path) == self.project_manifest]
        if containing := [project for project in projects if not project or is_within(cwd, project)]:
            return max(containing, key=len)
        return min(projects, key=lambda project: project.count("/"), default=None)


def read_tracked_file(worktree: Path, path: str) -> bytes:
    """Return the content of `path`, or b"" if a command has replaced it or a parent with a symlink."""
    return directories.read_regular_file(worktree / path) if directories.is_real_path(worktree / path) else b""


def _create_go_recipe(inputs: RecipeInputs) -> PrebuildRecipe:
    package = posixpath.join(inputs.project_directory, "cleveragents_prebuild")

    def create_stubs() -> dict[str, bytes]:
        imports = {b"testing"}
        for path in inputs.tracked_paths:
            if path.endswith(".go"):
                for declaration in GO_IMPORT_DECLARATION.findall(read_tracked_file(inputs.worktree, path)):
                    imports.update(GO_IMPORT_PATH.findall(declaration))
        imports = {path for path in imports - {b"C", b"all", b"std", b"cmd"} if b"internal" not in path.split(b"/")}
        return {f"{package}/imports.txt": b"\n".join(sorted(imports))}

    options = " ".join(sorted(set(GO_OPTIONS.findall(inputs.command))))
    script = GO_SCRIPT.format(options=options, template=GO_LIST_TEMPLATE)
    if re.search(r"\bgo\s+vet\b", inputs.command):  # It runs other analyzers than `go test` does.
        script += f"go vet {options} .\n"
    return PrebuildRecipe(script, package, create_stubs)


def _create_cargo_recipe(inputs: RecipeInputs) -> PrebuildRecipe | None:
    """Return None before Cargo 1.91, which keeps intermediate files in the worktree."""
    match = re.search(r'"build_directory":("[^"]*")', inputs.probe_output)
    try:
        build_directory = json.loads(match[1]) if match else None
    except ValueError:
        return None
    if build_directory is None or not is_within(build_directory, inputs.cache / CARGO_BUILD_DIRECTORY):
        return None
    # The directory's name is a hash of the workspace's path, which differs for the skeleton.
    lines = [f"export CARGO_BUILD_BUILD_DIR={shlex.quote(build_directory)}"]
    for toolchain, subcommand, arguments in CARGO_INVOCATION.findall(inputs.command) or [("", "build", "")]:
        argv = ["cargo", toolchain.strip(), "check" if subcommand in ("check", "clippy") else "build"]
        argv += ["--keep-going", "--all-targets", *CARGO_OPTIONS.findall(arguments.partition(" -- ")[0])]
        if not inputs.allows_network:
            argv.append("--offline")
        lines.append(" ".join(filter(None, argv)))
    stubs = {path: CARGO_STUB for path in inputs.tracked_paths if path.endswith(".rs")}
    return PrebuildRecipe("\n".join(dict.fromkeys(lines)), inputs.project_directory, lambda: stubs)


BUILD_TOOLS = (
    BuildTool(
        name="go",
        project_manifest="go.mod",
        manifest_pattern=re.compile(r"(.*/)?go\.(mod|sum|work|work\.sum)"),
        build_directory=GO_BUILD_DIRECTORY,
        download_directory="go-modules",
        probe_command="GOTOOLCHAIN=local go version",
        success_pattern=re.compile(r"(?m)^ok\s"),
        create_recipe=_create_go_recipe,
    ),
    BuildTool(
        name="cargo",
        project_manifest="Cargo.toml",
        manifest_pattern=re.compile(r"(.*/)?(Cargo\.(toml|lock)|(\.cargo/config|rust-toolchain)(\.toml)?)"),
        build_directory=CARGO_BUILD_DIRECTORY,
        download_directory="cargo",
        probe_command="cargo --version; cargo metadata --no-deps --offline --format-version 1 "
        """| grep -o '"build_directory":"[^"]*"'""",
        success_pattern=re.compile(r"could not compile"),
        create_recipe=_create_cargo_recipe,
    ),
)
