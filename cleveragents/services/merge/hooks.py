"""Running the user's commit hooks in the state that plain git gives them. They run in the sandbox, like a check."""

import os
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cleveragents.core.constants import PLANS_DIR
from cleveragents.core.errors import Error, PlanCommand
from cleveragents.git.process import join_with_nul
from cleveragents.sandbox.dependencies import directories
from cleveragents.sandbox.layout import CommandResult
from cleveragents.services.merge.hook_git_directory import create_git_directory
from cleveragents.services.merge.hook_sources import HOOKS, HookSources
from cleveragents.services.plan_context import PlanContext
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.text import truncate_middle
from cleveragents.tools.workspace import Workspace

# The variables with which a user configures a hook manager for one command.
MANAGER_VARIABLES = ("SKIP", "PRE_COMMIT_ALLOW_NO_CONFIG", "HUSKY", "LEFTHOOK", "LEFTHOOK_EXCLUDE")
# git exports its exec path to a hook, and puts it first on PATH.
EXPORT_EXEC_PATH = 'GIT_EXEC_PATH=$(git --exec-path) && export GIT_EXEC_PATH PATH="$GIT_EXEC_PATH:$PATH"'
LEFTHOOK_NOT_FOUND = "Can't find lefthook in PATH"  # Its hook script prints this and exits with 0.
FAILURE_HINT = t"Nothing was committed. Fix it in {PlanCommand('path')}, or skip the hooks with --no-verify."
MAX_OUTPUT_CHARS = 4000


def run_commit_hooks(context: PlanContext, tree: str, parents: list[str], message: str, branch: str) -> tuple[str, str]:
    """Run the commit hooks for a commit on `branch`. Return the tree and the message as the hooks leave them."""
    objects, sources = context.plan.repo.objects, HookSources(context.plan.repo)
    base_tree = objects.get_tree_id(parents[0])
    applicable_hooks = [hook for hook in HOOKS if len(parents) > 1 or hook != "pre-merge-commit"]
    if not (hooks := [hook for hook in applicable_hooks if sources.is_installed(hook, [base_tree, tree])]):
        return tree, message
    sources.register_secrets()
    # Plan records are not staged, so that a linter cannot reject them.
    staged_tree = objects.edit_tree(tree, {PLANS_DIR: objects.get_entry(base_tree, PLANS_DIR)})
    commit = PendingCommit(staged_tree, parents, message, branch)

    # A change to the hook definitions must not exempt the code that comes with it from the existing ones.
    base_definitions = {path: objects.get_entry(base_tree, path) for path in sources.definition_paths}
    if (tree_with_base_definitions := objects.edit_tree(staged_tree, base_definitions)) not in (staged_tree, base_tree):
        context.events.emit_note(f"The change edits the hooks, so they first run as they are defined on {branch}.")
        _run_hooks(context, sources, hooks, replace(commit, tree=tree_with_base_definitions))
    hooked_tree, hooked_message = _run_hooks(context, sources, hooks, commit)
    return objects.edit_tree(hooked_tree, {PLANS_DIR: objects.get_entry(tree, PLANS_DIR)}), hooked_message


@dataclass(frozen=True)
class PendingCommit:
    tree: str
    parents: list[str]
    message: str
    branch: str


def _run_hooks(context: PlanContext, sources: HookSources, hooks: list[str], commit: PendingCommit) -> tuple[str, str]:
    """Run `hooks` as `git commit` does, or for a merge as `git commit` on the plan's branch and then `git merge` do."""
    repo, plan_branch, is_merge = context.plan.repo, context.plan.branch, len(commit.parents) > 1
    author_name, _, author_email = repo.identities[0].removesuffix(">").rpartition(" <")
    env = {
        "GIT_AUTHOR_NAME": author_name,
        "GIT_AUTHOR_EMAIL": author_email,
        "GIT_AUTHOR_DATE": f"@{int(time.time())} {time.strftime('%z')}",
    }
    with _open_runner(context, sources, hooks, commit, plan_branch if is_merge else commit.branch) as runner:
        runner.run_hook("pre-commit", [], env)
        if is_merge:
            head, merge_head = commit.parents[:2]
            env = {"GIT_REFLOG_ACTION": f"merge {plan_branch}", f"GITHEAD_{merge_head}": plan_branch}
            refs = {"HEAD": f"ref: refs/heads/{commit.branch}\n", f"refs/heads/{plan_branch}": f"{merge_head}\n"}
            runner.write_git_files(refs | {"ORIG_HEAD": f"{head}\n"})
            runner.run_hook("pre-merge-commit", [], env)
            # git writes these only after pre-merge-commit. The pre-commit framework checks no files once they exist.
            runner.write_git_files({"MERGE_HEAD": f"{merge_head}\n", "MERGE_MODE": "no-ff"})
        message_path = runner.git_directory / ("MERGE_MSG" if is_merge else "COMMIT_EDITMSG")
        runner.write_git_files({message_path.name: commit.message})
        runner.run_hook("prepare-commit-msg", [f".git/{message_path.name}", "merge" if is_merge else "message"], env)
        runner.run_hook("commit-msg", [f".git/{message_path.name}"], env)
        message_bytes = directories.read_regular_file(message_path) if directories.is_real_path(message_path) else b""
        return runner.capture_tree(), repo.git("stripspace", input=message_bytes) or commit.message


@contextmanager
def _open_runner(
    context: PlanContext, sources: HookSources, hooks: list[str], commit: PendingCommit, head_branch: str
) -> Iterator[HookRunner]:
    """Yield a runner whose worktree has `commit.tree` staged, with HEAD on `head_branch`."""
    repo, store = context.plan.repo, _get_pre_commit_store()
    commit_id = repo.create_commit(commit.tree, commit.parents, commit.message)
    with context.create_workspace_factory().open_workspace(commit_id) as workspace:
        readable_paths = [*workspace.sandbox_settings.readable, str(store), *map(str, sources.list_readable_paths())]
        workspace.sandbox_settings = replace(workspace.sandbox_settings, readable=readable_paths)
        with workspace.sandbox.isolate_check(), ExitStack() as stack:
            workspace.prepare_sandbox()
            worktree, temp_directory = workspace.worktree, workspace.worktree.layout.temp.resolve()
            git_directory = stack.enter_context(workspace.sandbox.replace_git_file())
            branches = [head_branch, commit.branch]
            hooks_directory = create_git_directory(git_directory, worktree, sources, commit.parents, branches)

            trees = [repo.objects.get_tree_id(commit.parents[0]), commit.tree]
            local_paths = sources.copy_local_definitions(worktree.root, trees)
            # Otherwise a hook would treat these as unstaged changes, and stash or stage them.
            tracked_paths = join_with_nul(path for path in local_paths if repo.objects.get_entry(commit.tree, path))
            git = worktree.get_git().with_index(git_directory / "index")
            git("update-index", "--skip-worktree", "-z", "--stdin", input=tracked_paths)
            _link_home_files(sources, worktree.layout.home)

            # The framework writes to its database on every run. The database has the paths of the installed hooks.
            (private_store := temp_directory / "pre-commit").mkdir(exist_ok=True)
            if (store / "db.db").is_file():
                shutil.copyfile(store / "db.db", private_store / "db.db")
            env = {name: os.environ[name] for name in MANAGER_VARIABLES if name in os.environ}
            env |= {"GIT_EDITOR": ":", "GIT_PREFIX": "", "GIT_INDEX_FILE": ".git/index"}
            env["PRE_COMMIT_HOME"] = str(private_store)
            timeout = context.config["plan.check_timeout"]
            yield HookRunner(workspace, sources, hooks, git_directory, hooks_directory, local_paths, env, timeout)


def _get_pre_commit_store() -> Path:
    """Return the directory in which the pre-commit framework installs hooks."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PRE_COMMIT_HOME") or cache_directory / "pre-commit")


def _link_home_files(sources: HookSources, sandbox_home: Path) -> None:
    """Make a file that a hook names as `~/path` available at that path below `sandbox_home`."""
    for path in sources.external_files:
        if path.is_relative_to(Path.home()):
            link = sandbox_home / path.relative_to(Path.home())
            if not os.path.lexists(link) and directories.is_real_path(link.parent):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)


@dataclass(frozen=True)
class HookRunner:
    workspace: Workspace
    sources: HookSources
    hooks: list[str]  # The installed hooks.
    git_directory: Path
    hooks_directory: Path  # Absolute, or relative to the worktree.
    local_paths: list[str]  # Copied from the checkout, and never committed.
    env: dict[str, str]
    timeout: float

    def run_hook(self, hook: str, arguments: list[str], env: dict[str, str]) -> None:
        """Run the commands that the git config has for `hook`, then its script. Raise an Error if one fails."""
        if hook not in self.hooks:
            return
        workspace = self.workspace
        try:
            workspace.authorize_command(f"hook {workspace.worktree.tree} {hook}", f"the {hook} hook")
        except ToolCallError:
            raise Error("hook_failed", f"The {hook} hook was not allowed to run.", FAILURE_HINT) from None
        workspace.events.emit_note(f"Running the {hook} hook.")
        commands = self.sources.configured_commands.get(hook, [])
        argvs = [["sh", "-c", f'{command} "$@"' if arguments else command, command] for command in commands]
        if os.access(workspace.worktree.root / self.hooks_directory / hook, os.X_OK):
            argvs.append([f"{self.hooks_directory}/{hook}"])
        for argv in argvs:
            command, tree_before = f"{EXPORT_EXEC_PATH} && {shlex.join([*argv, *arguments])}", self.capture_tree()
            result = workspace.run_command(command, self.timeout, env=self.env | env)
            if result.exit_code and not result.timed_out and self.capture_tree() != tree_before:
                # Many formatters fail after they have changed a file, and expect it to be staged for another run.
                result = workspace.run_command(f"git add --update && {command}", self.timeout, env=self.env | env)
            self._require_success(hook, result)

    def write_git_files(self, contents: dict[str, str]) -> None:
        """Write each text in `contents` to its path in the git directory, following no symlink that a hook created."""
        for name, text in contents.items():
            path = self.git_directory / name
            if not directories.is_real_path(path.parent) or any(map(Path.is_file, path.parents)):
                raise Error("hook_failed", f"A hook replaced a parent directory of .git/{name}.", FAILURE_HINT)
            path.parent.mkdir(parents=True, exist_ok=True)
            directories.discard_paths([path], self.workspace.worktree.layout.trash)
            directories.replace_file(path, os.fsencode(text))

    def capture_tree(self) -> str:
        """Return the tree of the tracked files as they are now, with the new files that a hook has staged."""
        worktree, repo = self.workspace.worktree, self.workspace.worktree.repo
        staged_paths = set(repo.git.with_index(self.git_directory / "index").read_fields("ls-files", "-z"))
        changed_paths = (path for path in worktree.list_changed_paths() if path not in self.local_paths)
        paths = [path for path in changed_paths if path in staged_paths or repo.objects.get_entry(worktree.tree, path)]
        return worktree.capture_changed_paths(paths).tree

    def _require_success(self, hook: str, result: CommandResult) -> None:
        output = truncate_middle(result.output.strip(), MAX_OUTPUT_CHARS)
        if result.timed_out:
            message = f"The {hook} hook timed out (`plan.check_timeout` = {self.timeout:g} seconds):\n{output}"
            raise Error("hook_failed", message, "Raise `plan.check_timeout`, or skip the hooks with --no-verify.")
        if result.exit_code:
            raise Error("hook_failed", f"The {hook} hook rejected the change:\n{output}", result.denial or FAILURE_HINT)
        if LEFTHOOK_NOT_FOUND in result.output.splitlines():
            hint = "Put lefthook on PATH, or skip the hooks with --no-verify."
            raise Error("hook_failed", f"The {hook} hook checked nothing: lefthook was not found in the sandbox.", hint)
