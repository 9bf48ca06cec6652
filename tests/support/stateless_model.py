"""A stateless scripted model, which supports concurrent plans and resumption at any step."""

import re

from support.cli_driver import report_done, submit_strategy


def create_stateless_responder(get_steps):
    """Return a responder that runs `get_steps(number)` for the goal "Task <number>", and retries interrupted steps."""

    def respond(request):
        steps = [submit_strategy(), *get_steps(int(re.search(r"Task (\d+)", request.text)[1]))]
        results = [message["text"] for message in request.messages if message["role"] == "tool"]
        completed_count = sum("interrupted" not in text or "is committed" in text for text in results)
        return steps[completed_count] if completed_count < len(steps) else report_done()

    return respond
