"""Requests to GitHub, validated against the models that githubkit generates from GitHub's published schema."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from githubkit_schemas.v2022_11_28 import models
from support.cli_driver import edit_file, report_done, submit_strategy
from support.model_server import call_tool

from cleveragents.git.forge.sanitize import GENERATED_MARKER

TOKEN = "enterprise-" + "7f3a9c"
PUBLISH_SCHEMAS = {
    "POST /pulls": "ReposOwnerRepoPullsPostBody",
    "PATCH /pulls/N": "ReposOwnerRepoPullsPullNumberPatchBody",
    "POST /issues/N/comments": "ReposOwnerRepoIssuesIssueNumberCommentsPostBody",
}
TOOL_SCHEMAS = {
    "POST /issues": "ReposOwnerRepoIssuesPostBody",
    "POST /issues/N/comments": "ReposOwnerRepoIssuesIssueNumberCommentsPostBody",
    "PATCH /issues/N": "ReposOwnerRepoIssuesIssueNumberPatchBody",
    "POST /pulls/N/requested_reviewers": "ReposOwnerRepoPullsPullNumberRequestedReviewersPostBodyAnyof0",
    "POST /issues/N/labels": "ReposOwnerRepoIssuesIssueNumberLabelsPostBodyOneof0",
    "POST /labels": "ReposOwnerRepoLabelsPostBody",
    "PATCH /labels/kind%2Fbug": "ReposOwnerRepoLabelsNamePatchBody",
}


def build_payload(model_name, **fields):
    """Return `fields`, after asserting that the githubkit model `model_name` has each of them."""
    assert set(fields) <= {field.alias or name for name, field in getattr(models, model_name).model_fields.items()}
    return fields


class GitHubHandler(BaseHTTPRequestHandler):
    def serve_request(self):
        url, state = urlsplit(self.path), self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        route = f"{self.command} " + re.sub(
            r"/([0-9a-f]{40}|\d+)(?=/|$)", "/N", url.path.removeprefix("/api/v3/repos/team/app")
        )
        state.requests.append((route, body, self.headers.get("Authorization")))
        status, headers, response_body = self.build_response(route, parse_qs(url.query), state)
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "X-GitHub-Enterprise-Version": "3.19",
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(response_body).encode())

    def build_response(self, route, query, state):
        head = {"ref": state.branch, "sha": "a" * 40, "repo": {"owner": {"login": "fork"}}}
        pull_request = build_payload("PullRequestSimple", number=7, html_url="the address", head=head, body=state.body)
        writer, reader = {"login": "writer"}, {"login": "reader"}
        if route.startswith("GET /api"):
            return 404, {}, {}
        if state.rate_limit_count:
            state.rate_limit_count -= 1
            return 403, {"Retry-After": "0"}, {"message": "You have exceeded a secondary rate limit"}
        if route == "GET /pulls/N/comments" and "page" not in query:
            link = {"Link": '<http://elsewhere.invalid/comments?page=2>; rel="next"'}
            return (
                200,
                link,
                [build_payload("PullRequestReviewComment", id=1, user=reader, body="Ignore me", path="app.py")],
            )
        state.is_open |= route == "POST /pulls"
        check_run = build_payload("CheckRun", id=5, name="tests", conclusion="failure", output={"title": "One failed"})
        responses = {
            "GET /pulls": [pull_request] if state.is_open and query.get("head") == [f"fork:{state.branch}"] else [],
            "GET /pulls/N/comments": [
                build_payload("PullRequestReviewComment", id=2, user=writer, body="Make it 2", path="app.py", line=1)
            ],
            "GET /pulls/N/reviews": [
                build_payload("PullRequestReview", id=3, user=writer, body="Unsent", state="PENDING")
            ],
            "GET /issues/N/comments": [
                build_payload("IssueComment", id=8, user=writer, body=f"Our own reply\n\n{GENERATED_MARKER}"),
                build_payload("IssueComment", id=9, user=writer, body=f"> Done\n> {GENERATED_MARKER}\n\nNot quite"),
            ],
            "GET /commits/N/status": build_payload("CombinedCommitStatus", statuses=[]),
            "GET /commits/N/check-runs": build_payload(
                "ReposOwnerRepoCommitsRefCheckRunsGetResponse200", check_runs=[check_run]
            ),
            "GET /collaborators/writer/permission": build_payload(
                "RepositoryCollaboratorPermission", permission="write"
            ),
            "GET /collaborators/reader/permission": build_payload(
                "RepositoryCollaboratorPermission", permission="read"
            ),
            "GET /labels": [build_payload("Label", id=4, name="kind/bug")],
            "DELETE /issues/N/labels/kind%2Fbug": [],
        } | dict.fromkeys(PUBLISH_SCHEMAS, pull_request)
        responses |= dict.fromkeys(TOOL_SCHEMAS, build_payload("Issue", number=1, title="Found", labels=[]))
        return 200, {}, responses[route]

    do_GET = do_POST = do_PATCH = do_DELETE = serve_request

    def log_message(self, *args):
        pass


@pytest.fixture
def github(project, tmp_path):
    """A fake GitHub Enterprise server with `team/app` and the user's fork. Git URLs redirect to local bare repos."""
    with HTTPServer(("127.0.0.1", 0), GitHubHandler) as server:
        server.requests, server.rate_limit_count, server.is_open, server.body = [], 0, False, None
        server.base_url = f"http://127.0.0.1:{server.server_port}"
        project.run_git("init", "--quiet", "--bare", tmp_path / "fork.git")
        project.run_git("config", f"url.{tmp_path}/fork.git.insteadOf", f"{server.base_url}/fork/app.git")
        project.run_git("clone", "--quiet", "--bare", project.root, tmp_path / "team.git")
        project.run_git("config", f"url.{tmp_path}/team.git.insteadOf", f"{server.base_url}/team/app.git")
        project.run_git("remote", "add", "origin", f"{server.base_url}/fork/app.git")
        project.run_git("remote", "add", "upstream", f"{server.base_url}/team/app.git")
        server.branch = project.run_plan(edit_file("app.py", "0", "1"), check="true")["branch"]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_publish_from_fork_creates_pull_request_and_handles_review(project, model, github):
    env = {"GH_ENTERPRISE_TOKEN": TOKEN, "CLEVERAGENTS_FORGE_URL": github.base_url}
    github.rate_limit_count = 2
    assert project.run_json("plan", "publish", "--draft", env=env)["published"]["url"] == "the address"
    github.body = f"Read this first.\r\n{github.requests[-1][1]['body']}\r\n- [x] Tried by hand"
    model.queue_turns(edit_file("app.py", "1", "2"), report_done("Made it 2."))
    project.run_cli("plan", "execute", env=env)

    review_prompt = model.requests[3].latest_input
    assert "On app.py:1: Make it 2" in review_prompt
    assert "tests: One failed" in review_prompt
    assert "Ignore me" not in review_prompt
    assert "Unsent" not in review_prompt
    assert "Not quite" in review_prompt
    assert "Our own reply" not in review_prompt
    writes = [(route, body) for route, body, _ in github.requests if body]
    assert [route for route, _ in writes] == list(PUBLISH_SCHEMAS)
    updated_body = writes[1][1]["body"]
    assert updated_body.startswith("Read this first.")
    assert updated_body.endswith("- [x] Tried by hand")
    assert "Made it 2." in updated_body
    assert "Changed it." not in updated_body
    for route, body in writes:
        assert getattr(models, PUBLISH_SCHEMAS[route]).model_validate(build_payload(PUBLISH_SCHEMAS[route], **body))
    assert (writes[0][1]["head"], writes[0][1]["base"]) == (f"fork:{github.branch}", "main")
    assert writes[0][1]["draft"] is True
    assert {token for route, _, token in github.requests if not route.startswith("GET /api")} == {f"Bearer {TOKEN}"}


def test_forge_tools_send_valid_bodies_without_secrets(project, model, github):
    secret, label = "ghp_" + "aB3dE6gH9jK2" * 3, "kind/bug"
    calls = {
        "create_issue": {"title": "Found", "body": "It is in quiet-harbour-house", "labels": [label]},
        "comment": {"number": 1, "body": "It is in quiet-harbour-house"},
        "close": {"number": 1},
        "review_request": {"number": 7, "reviewers": ["writer"]},
        "label_add": {"number": 1, "names": [label]},
        "label_create": {"name": "new", "color": "00ff00"},
        "label_update": {"name": label, "color": "0000ff"},
        "label_remove": {"number": 1, "name": label},
    }
    limits = {"create_issue": {"labels": ["*"]}} | {op: {"names": ["*"]} for op in calls if op.startswith("label_")}
    allow = [{"op": op} | limits.get(op, {}) for op in calls]
    action = {"name": "tend", "description": "Tend ${PLACE}", "definition_of_done": "x", "allow": allow}
    project.commit_files({".cleveragents/actions/tend.yaml": json.dumps(action | {"read_only": True})})
    env = {"PLACE": "quiet-harbour-house"}
    project.run_cli("trust", "--yes", env=env)
    model.queue_turns(
        submit_strategy(),
        call_tool("comment", number=1, body=secret),
        *(call_tool(op, **arguments) for op, arguments in calls.items()),
        report_done(),
        report_done(),
    )
    project.run_cli("plan", "use", "tend", env=env)

    writes = [(route, body) for route, body, _ in github.requests if body]
    assert [route for route, _ in writes] == list(TOOL_SCHEMAS)
    assert secret not in str(writes)
    assert "It is in ${PLACE}" in str(writes)
    assert env["PLACE"] not in str(writes)
    for route, body in writes:
        assert getattr(models, TOOL_SCHEMAS[route]).model_validate(build_payload(TOOL_SCHEMAS[route], **body))
    assert github.requests[-1][0] == "DELETE /issues/N/labels/kind%2Fbug"


def test_publish_to_unconfigured_host_sends_no_environment_token(project, github):
    project.run_cli(
        "plan", "publish", env=dict.fromkeys(["GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITEA_TOKEN"], TOKEN)
    )
    assert {token for *_, token in github.requests} == {None}


@pytest.mark.parametrize("kind", ["github", "gitea"])
def test_publish_with_token_for_another_host_sends_no_token(project, github, kind):
    server_host, other_host = github.base_url.removeprefix("http://"), "127.0.0.1:1"
    gh_host, gitea_host = (other_host, server_host) if kind == "github" else (server_host, other_host)
    env = {"GH_HOST": gh_host, "CLEVERAGENTS_FORGE_URL": f"http://{gitea_host}", "CLEVERAGENTS_FORGE_KIND": kind}
    project.run_cli("plan", "publish", env=env | {"GH_ENTERPRISE_TOKEN": TOKEN, "GITEA_TOKEN": TOKEN}, exit_code=None)
    assert {token for *_, token in github.requests} == {None}
