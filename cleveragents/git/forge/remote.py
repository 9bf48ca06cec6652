"""Git remotes: their URLs, their host-specific tokens, and the git commands that contact them."""

import os
import re
import shutil
import signal
import subprocess
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from cleveragents.core import redaction
from cleveragents.core.errors import EXIT_USAGE, Error, PushRejectedError, RemoteError
from cleveragents.git.process import Git
from cleveragents.git.repo import Repo

OWN_PUSH_VARIABLE = "CLEVERAGENTS_OWN_PUSH"  # set for the hooks of a push by CleverAgents, which must start no plan
GH_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Remote:
    name: str
    base_url: str  # such as https://example.com; empty for a path on this machine
    path: str  # such as team/project
    password: str = ""

    @property
    def host(self) -> str:
        return urlsplit(self.base_url).netloc

    @staticmethod
    def from_name(repo: Repo, name: str) -> Remote:
        if not (url := repo.config.get(f"remote.{name}.url")):
            raise Error("no_remote", f"There is no remote named {name}.", "Add one with `git remote add`.", EXIT_USAGE)
        if scp := re.fullmatch(r"(?:[^@/]+@)?([^:/]+):(?!//)(.+)", url):
            url = f"ssh://{scp[1]}/{scp[2]}"
        parts = urlsplit(url)
        path = parts.path.strip("/").removesuffix(".git")
        if parts.scheme not in ("http", "https"):
            return Remote(name, f"https://{parts.hostname}" if parts.hostname else "", path)
        return Remote(name, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", path, unquote(parts.password or ""))


def list_remote_names(repo: Repo) -> list[str]:
    return [match[1] for key in repo.config if (match := re.fullmatch(r"remote\.(.*)\.url", key))]


def select_upstream_name(repo: Repo, target: str) -> str:
    """Return the remote on which pull requests into `target` are opened."""
    return _select_remote_name(repo, "upstream", repo.config.get(f"branch.{target}.remote"), "origin")


def select_remotes(repo: Repo, target: str) -> tuple[Remote, Remote]:
    """Return the remote to push to and the remote for pull requests into `target`. They differ for a fork."""
    default_name = _select_remote_name(repo, "origin", repo.config.get(f"branch.{target}.remote"))
    push_name = repo.config.get("remote.pushdefault", default_name)
    return Remote.from_name(repo, push_name), Remote.from_name(repo, select_upstream_name(repo, target))


def _select_remote_name(repo: Repo, *candidates: str | None) -> str:
    """Return the first of `candidates` that is a remote, or else the first remote."""
    names = list_remote_names(repo)
    return next((name for name in (*candidates, *names) if name and name in names), "origin")


def find_token(repo: Repo, remote: Remote, kind: str, trusted_url: str | None) -> str | None:
    """Return the API token for `remote`, or None. A token variable is used only for the host configured for it."""
    env = os.environ
    ci_url = env.get("GITEA_SERVER_URL") or env.get("GITHUB_SERVER_URL")
    # A token variable names no host, so it belongs to the first server that the user or the CI job configures.
    token_url = f"https://{env['GH_HOST']}" if kind == "github" and env.get("GH_HOST") else trusted_url or ci_url or ""
    variables = []
    if remote.host == "github.com":
        variables = ["GH_TOKEN", "GITHUB_TOKEN"]
    elif remote.base_url == token_url.rstrip("/"):
        prefixes = ("GITEA", "FORGEJO") if kind == "gitea" else ("GH_ENTERPRISE", "GITHUB_ENTERPRISE")
        variables = [f"{prefix}_TOKEN" for prefix in prefixes]
    if kind == "github" and remote.base_url == ci_url:
        variables.append("GITHUB_TOKEN")
    token = next((env[name] for name in variables if env.get(name)), remote.password)
    if not token and kind == "github" and shutil.which("gh"):
        # gh would return the value of a token variable for any host.
        token = _read_gh_token(remote.host, {name: value for name, value in env.items() if not name.endswith("_TOKEN")})
    if not token:
        git = repo.git.with_env(GIT_ASKPASS="", GCM_INTERACTIVE="never")
        response = git(
            "credential", "fill", input=f"url={remote.base_url}/{remote.path}.git\n\n".encode(), ok_codes=None
        )
        token = dict(line.partition("=")[::2] for line in response.split("\n")).get("password", "")
    redaction.register_secret("FORGE_TOKEN", token := token.strip())
    return token or None


def _read_gh_token(host: str, environment: dict[str, str]) -> str:
    """Return the token that `gh` has for `host`, or an empty string."""
    command = ["gh", "auth", "token", "--hostname", host]
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, text=True, process_group=0, **streams) as process:
        try:
            stdout, _ = process.communicate(timeout=GH_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            message = f"`gh auth token --hostname {host}` did not finish within {GH_TIMEOUT_SECONDS} s."
            raise Error("forge_unreachable", message, "Unlock gh's keyring, or set a token variable.") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    return "" if process.returncode else stdout


def fetch_branch(repo: Repo, remote: str, branch: str) -> str | None:
    """Update the remote-tracking ref of `branch`, and return its tip. Return None if `remote` has no such branch."""
    ref, tracking_ref = f"refs/heads/{branch}", f"refs/remotes/{remote}/{branch}"
    tips = {name: tip for tip, name in map(str.split, run_remote_command(repo, "ls-remote", remote, ref).splitlines())}
    if ref not in tips:
        return None
    if repo.resolve_commit(tracking_ref) != tips[ref]:
        refspec = f"+{ref}:{tracking_ref}"
        run_remote_command(repo, "fetch", "--quiet", "--no-tags", "--no-write-fetch-head", remote, refspec)
    return repo.resolve_commit(tracking_ref)


def run_remote_command(repo: Repo, command: str, *args: str, run_hooks: bool = True) -> str:
    # A push runs the user's hooks, since pre-push uploads LFS files. The terminal is shared for passphrase prompts.
    git = Git(repo.root, {OWN_PUSH_VARIABLE: "1"}, settings=()) if command == "push" and run_hooks else repo.git
    try:
        result = git.run_command(command, *args, ok_codes=None, start_new_session=False)
    except Error as error:  # a timeout
        raise RemoteError(error.message, "Check the connection, then run the command again.") from None
    if result.returncode:
        output = (result.stdout + result.stderr).decode(errors="replace").strip()
        hint = "Nothing on the remote was overwritten. Fix the reported error, then run the command again."
        raise (PushRejectedError if command == "push" else RemoteError)(f"git {command} failed: {output}", hint)
    return result.stdout.decode(errors="replace")
