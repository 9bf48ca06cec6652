"""The private, writable git directory in which hooks stage files, stash and write objects."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from cleveragents.core import files
from cleveragents.core.redaction import redact_text
from cleveragents.git.process import Git
from cleveragents.sandbox import git_view
from cleveragents.sandbox.dependencies.settings import SECRET_NAME, URL_CREDENTIALS
from cleveragents.sandbox.worktree import Worktree
from cleveragents.services.merge.hook_sources import HookSources

# The config keys that git and common hook tools read for a hook. `secrets` is the section of git-secrets.
COPIED_KEYS = re.compile(
    r"(user|author|committer)\.(name|email)|core\.(whitespace|commentchar|commentstring|quotepath|abbrev)"
    r"|(hooks|secrets|gitflow|gerrit|trailer|i18n)\..+|remote\..+\.(url|pushurl|fetch)|remote\.pushdefault"
    r"|branch\..+\.(remote|pushremote|merge)|push\.default|init\.defaultbranch|diff\.renames|commit\.cleanup"
)
# Not copied even if a hook names them: they hold credentials, or describe the user's own git directory.
EXCLUDED_KEYS = re.compile(r"(core|extensions|include|includeif|credential|http|url|sendemail|imap)\..+")


def create_git_directory(
    git_directory: Path, worktree: Worktree, sources: HookSources, parents: list[str], branches: list[str]
) -> Path:
    """Create `git_directory` with each of `branches` at `parents[0]` and HEAD on the first. Return its hooks path."""
    repo = worktree.repo
    shutil.copytree(worktree.layout.git_view, git_directory)
    git_view.hide_records(repo, git_directory, parents)
    refs = {"HEAD": f"ref: refs/heads/{branches[0]}"} | {f"refs/heads/{branch}": parents[0] for branch in branches}
    for row in repo.git("for-each-ref", "--format=%(refname) %(symref)", "refs/remotes/*/HEAD").splitlines():
        ref, _, symref_target = row.partition(" ")
        if symref_target:
            refs[ref] = f"ref: {symref_target}"
    for ref, value in refs.items():
        files.write_atomically(git_directory / ref, os.fsencode(f"{value}\n"))

    # `info` has the attributes, and lefthook's checksum and remote configs.
    shutil.rmtree(git_directory / "info")
    for name in ("info", "hooks"):
        sources.copy_hook_files(repo.common_dir / name, git_directory / name, worktree.root)
    config_entries, hooks_directory = list(_list_config_entries(sources)), Path(".git/hooks")
    if "core.hookspath" in repo.config:
        if sources.directory == repo.root or sources.get_checkout_path(sources.directory):
            hooks_directory = sources.directory.relative_to(repo.root)
        else:
            copy_directory = git_directory / "configured-hooks"
            sources.copy_hook_files(sources.scripts_directory, copy_directory, worktree.root)
            hooks_directory = copy_directory / sources.directory.relative_to(sources.scripts_directory)
        config_entries.append(("core.hookspath", str(hooks_directory)))
    with (git_directory / "config").open("ab") as config_file:
        config_file.writelines(_format_config_entry(key, value) for key, value in config_entries)
    return hooks_directory


def _list_config_entries(sources: HookSources) -> Iterator[tuple[str, str]]:
    """Yield the user's git config entries that hooks read, in order, except those that look secret."""
    named_keys = set(re.findall(r"[\w-]+(?:\.[\w-]+)+", sources.script_text.lower()))
    for row in Git(sources.repo.root, settings=()).read_fields("config", "--list", "-z"):
        key, has_value, value = row.partition("\n")
        if COPIED_KEYS.fullmatch(key) or (key.lower() in named_keys and not EXCLUDED_KEYS.fullmatch(key)):
            if key.startswith(("remote.", "branch.")):
                value = URL_CREDENTIALS.sub("", value)
            is_switch = not has_value or value in ("true", "false")
            if is_switch or (not SECRET_NAME.search(key.rpartition(".")[2]) and redact_text(value) == value):
                yield key, value if has_value else "true"


def _format_config_entry(key: str, value: str) -> bytes:
    section_path, _, name = key.rpartition(".")
    section, has_subsection, subsection = section_path.partition(".")
    header = f"{section} {_quote_config_text(subsection)}" if has_subsection else section
    return os.fsencode(f"[{header}]\n{name} = {_quote_config_text(value)}\n")


def _quote_config_text(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
