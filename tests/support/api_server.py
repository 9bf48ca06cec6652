"""Run `cleveragents serve` in a separate process, and send HTTP requests to it."""

import json
import os
from contextlib import contextmanager

import httpx2

from support.cli_driver import wait_until


class ApiServer:
    def __init__(self, process, url, link, token):
        self.process, self.url, self.link, self.token = process, url, link, token
        self.http = httpx2.Client(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=120, trust_env=False
        )

    def get(self, route, status_code=200, **params):
        return _read_body(self.http.get(route, params=params), status_code)

    def post(self, route, status_code=200, **body):
        return _read_body(self.http.post(route, json=body), status_code)

    def wait_until_stopped(self, plan):
        """Wait until the event stream of `plan` ends, and return the plan's status."""
        assert list(self.stream_events(f"/runs/{plan['id']}/events"))[-1]["event"] == "end"
        return self.get(f"/plans/{plan['id']}")

    def stream_events(self, route, **headers):
        with self.http.stream("GET", route, headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            fields = {}
            for line in response.iter_lines():
                if line:
                    fields |= dict([line.split(": ", 1)])
                elif "data" in fields:
                    yield fields | {"data": json.loads(fields["data"])}
                    fields = {}


def _read_body(response, status_code):
    assert response.status_code == status_code, response.text
    return response.json() if response.headers["content-type"] == "application/json" else response.text


@contextmanager
def run_server(project, *args, token=None):
    """Run `serve` and yield an `ApiServer`. `project` must be a `ForkedProject`."""
    with project.start_cli("serve", "--format", "json", *args, env={"CLEVERAGENTS_SERVE_TOKEN": token}) as process:
        wait_until(lambda: process.read_stdout().endswith(b"}\n") or process.returncode is not None)
        assert process.returncode is None, process.communicate()
        startup_info = json.loads(process.read_stdout())
        server = ApiServer(process, startup_info["url"], startup_info["link"], token or startup_info["token"])
        try:
            yield server
        finally:
            server.http.close()
            process.kill()
            stderr = os.fsdecode(process.communicate()[1])
    assert not stderr, stderr
    assert not project.server.rejections
