"""A client for the REST APIs of GitHub and Gitea, which are nearly identical."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import quote

import httpx2

from cleveragents.core.config import Config
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.git.forge.remote import Remote, find_token, select_remotes
from cleveragents.git.forge.sanitize import update_description
from cleveragents.git.repo import Repo

MAX_RETRY_DELAY_SECONDS = 120  # GitHub requires at least 60 when it specifies no delay
MAX_REQUEST_ATTEMPTS = 4
MAX_PAGES = 100


@dataclass(frozen=True)
class ReviewComment:
    id: str
    author: str | None  # None for a failed CI job
    text: str


def detect_forge_kind(remote: Remote, config: Config) -> str:
    """Return github, gitea, gitlab or none for `remote`. An unknown host is probed without a token."""
    if (kind := config["forge.kind"]) != "auto" or not remote.base_url:
        return "none" if kind == "auto" else str(kind)
    if remote.host == "github.com" or "gitlab" in remote.host.split("."):
        return "github" if remote.host == "github.com" else "gitlab"
    for kind, path in {"gitea": "api/v1/version", "github": "api/v3/meta"}.items():
        try:
            response = httpx2.get(f"{_get_site_url(remote)}/{path}", timeout=10)
        except httpx2.HTTPError:
            return "none"
        if "x-github-enterprise-version" in response.headers:
            return "github"
        if response.status_code in (200, 401, 403) and "json" in response.headers.get("content-type", ""):
            return kind
    return "none"


def _get_site_url(remote: Remote) -> str:
    """Return the forge's root URL. Gitea can be served under a path prefix."""
    return "/".join([remote.base_url, *remote.path.split("/")[:-2]])


class ForgeClient:
    def __init__(self, repo: Repo, remote: Remote, kind: str, config: Config) -> None:
        self.is_github, self.remote = kind == "github", remote
        self._api_url = "https://api.github.com"
        if remote.host != "github.com":
            self._api_url = f"{_get_site_url(remote)}/api/{'v3' if self.is_github else 'v1'}"
        self._repo_url = f"{self._api_url}/repos/{'/'.join(remote.path.split('/')[-2:])}"
        token = find_token(repo, remote, kind, config["forge.url"])
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        if self.is_github:
            headers |= {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
        self._http = httpx2.Client(headers=headers, timeout=60)
        self.can_write = cache(self._can_write)

    def get_issue(self, number: int) -> dict[str, Any]:
        return dict(self.send_request("GET", f"/issues/{number}").json())

    def find_pull_request(self, owner: str, branch: str) -> dict[str, Any] | None:
        for pull in self.iter_items(
            "/pulls", state="open", **({"head": f"{owner}:{branch}"} if self.is_github else {})
        ):
            head_owner = (pull["head"].get("repo") or {}).get("owner") or {}
            if pull["head"]["ref"] == branch and head_owner.get("login", "").lower() == owner.lower():
                return pull
        return None

    def upsert_pull_request(self, owner: str, branch: str, base: str, title: str, body: str, is_draft: bool) -> Any:
        """Open a pull request for `branch`, or update the description of the open one. Return the pull request."""
        if pull := self.find_pull_request(owner, branch):
            description = update_description(pull.get("body") or "", body)
            return self.send_request("PATCH", f"/pulls/{pull['number']}", json={"body": description}).json()
        is_fork = owner.lower() != self.remote.path.split("/")[-2].lower()
        head = f"{owner}:{branch}" if is_fork else branch
        fields: dict[str, Any] = {"title": title, "head": head, "base": base, "body": body}
        if is_draft:
            fields |= {"draft": True} if self.is_github else {"title": f"WIP: {title}"}
        return self.send_request("POST", "/pulls", json=fields).json()

    def post_comment(self, number: int, body: str) -> None:
        self.send_request("POST", f"/issues/{number}/comments", json={"body": body})

    def get_label(self, name: str) -> dict[str, Any]:
        """Return the existing label `name`. GitHub would create a missing one, which needs a separate allowance."""
        labels = list(self.iter_items("/labels"))
        names = [label["name"] for label in labels]
        if name not in names:
            raise Error("no_such_label", f"There is no label {name!r}.", f"The labels are: {names}")
        return labels[names.index(name)]

    def get_label_key(self, name: str) -> Any:
        """Return the API's identifier for the label `name`: its name on GitHub, its id on Gitea."""
        return self.get_label(name)["name" if self.is_github else "id"]

    def add_labels(self, number: int, names: list[str]) -> None:
        self.send_request("POST", f"/issues/{number}/labels", json={"labels": list(map(self.get_label_key, names))})

    def get_diff(self, number: int) -> str:
        if self.is_github:
            return self.send_request("GET", f"/pulls/{number}", headers={"Accept": "application/vnd.github.diff"}).text
        return self.send_request("GET", f"/pulls/{number}.diff").text

    def iter_review_comments(self, pull_request: dict[str, Any]) -> Iterator[ReviewComment]:
        number, commit = pull_request["number"], pull_request["head"]["sha"]
        reviews = [review for review in self.iter_items(f"/pulls/{number}/reviews") if review["state"] != "PENDING"]
        paths = [f"/pulls/{number}/comments"]
        if not self.is_github:
            paths = [f"/pulls/{number}/reviews/{review['id']}/comments" for review in reviews]
        groups = {
            "comment": self.iter_items(f"/issues/{number}/comments"),
            "review": (review for review in reviews if review["state"] not in ("APPROVED", "DISMISSED")),
            "line": (item for path in paths for item in self.iter_items(path)),
        }
        for kind, items in groups.items():
            for item in (item for item in items if item.get("body") and item.get("user")):
                line = item.get("line") or item.get("original_line") if self.is_github else item.get("position")
                location = f"On {item['path']}{f':{line}' if line else ''}: " if item.get("path") else ""
                yield ReviewComment(f"{kind} {item['id']}", item["user"]["login"], location + item["body"])
        for status in self.iter_items(f"/commits/{commit}/status", key="statuses"):
            if status.get("state", status.get("status")) in ("failure", "error"):
                summary = f"{status['context']}: {status['description']}"
                yield ReviewComment(f"status {commit[:10]} {status['id']}", None, summary)
        for run in self.iter_items(f"/commits/{commit}/check-runs", key="check_runs") if self.is_github else ():
            if run["conclusion"] in ("failure", "timed_out"):
                summary = "\n".join(run["output"].get(key) or "" for key in ("title", "summary", "text")).strip()
                yield ReviewComment(f"run {run['id']}", None, f"{run['name']}: {summary or run['conclusion']}")

    def _can_write(self, login: str) -> bool:
        """Return whether `login` has write access. Gitea answers only repo admins, and a refusal counts as False."""
        path = f"/collaborators/{quote(login, safe='')}/permission"
        response = self.send_request("GET", path, allowed_statuses=(403, 404))
        return response.is_success and response.json()["permission"] in ("owner", "admin", "write")

    def iter_items(self, path: str, key: str = "", **params: str) -> Iterator[dict[str, Any]]:
        page_size = {"per_page": "100"} if self.is_github else {"limit": "50"}
        response = self.send_request("GET", path, params=params | page_size)
        for _ in range(MAX_PAGES):
            yield from (response.json()[key] if key else response.json()) or ()
            if not (next_url := response.links.get("next", {}).get("url")):
                return
            # Use only the query of the server's link, so that the token is never sent to another host.
            response = self.send_request("GET", path, params=httpx2.URL(next_url).params)

    def send_request(
        self, method: str, path: str, allowed_statuses: tuple[int, ...] = (), **options: Any
    ) -> httpx2.Response:
        url = self._repo_url + path
        for attempt in range(1, MAX_REQUEST_ATTEMPTS + 1):
            try:
                response = self._http.request(method, url, **options)
            except httpx2.HTTPError as error:
                raise Error("forge_unreachable", f"{self.remote.host} did not answer: {error}", "Try again.") from None
            if response.next_request and str(response.next_request.url).startswith(f"{self._api_url}/"):
                url, options = str(response.next_request.url), options | {"params": None}  # the repo was renamed
                continue
            delay = _get_retry_delay(response)
            if delay is None and response.status_code >= 500 and method == "GET":
                delay = attempt / 2
            if delay is None or delay > MAX_RETRY_DELAY_SECONDS or attempt == MAX_REQUEST_ATTEMPTS:
                break
            time.sleep(delay)
        if response.is_success or (response.status_code in allowed_statuses and _get_retry_delay(response) is None):
            return response
        if (delay := _get_retry_delay(response)) is not None:
            raise Error("rate_limited", f"{self.remote.host} is limiting requests.", f"Try again in {delay:.0f} s.")
        hint = "Fix the reported error, then run the command again."
        if response.status_code in (401, 403, 404):
            hint = f"Provide a token with write access to {self.remote.host}, through gh or git's credential helper."
        message = f"{self.remote.host} refused {method} {path} ({response.status_code}): {response.text[:400]}"
        raise Error("forge_refused", message, hint)


@cache
def get_forge_client(repo: Repo) -> ForgeClient:
    """Return the client for the upstream remote of the current branch."""
    config, remote = Config(repo.root), select_remotes(repo, repo.get_current_branch() or "")[1]
    if (kind := detect_forge_kind(remote, config)) not in ("github", "gitea"):
        raise Error("no_forge", f"The remote {remote.name} has no GitHub or Gitea API.", "Set forge.kind.", EXIT_USAGE)
    return ForgeClient(repo, remote, kind, config)


def _get_retry_delay(response: httpx2.Response) -> float | None:
    headers = response.headers
    if response.status_code not in (403, 429):
        return None
    if headers.get("retry-after", "").isdecimal():
        return int(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(0, int(headers["x-ratelimit-reset"]) - time.time())
    return 60 if response.status_code == 429 or "secondary rate limit" in response.text else None
