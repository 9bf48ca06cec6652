"""A scripted model for concurrent plans, which selects a script by the goal in each request."""

import re

from support.cli_driver import report_done, submit_strategy


class GoalRouter:
    def __init__(self, server, **turns):
        """`turns` maps each goal to the turns between its strategy and report. Each conversation restarts them."""
        self.server, self.turns = server, turns
        server.respond = self

    def __call__(self, request):
        turns, turn_count = [submit_strategy(), *self.turns.get(get_goal(request), ())], self.count_turns(request)
        return turns[turn_count] if turn_count < len(turns) else report_done(f"Did {get_goal(request)}.")

    @staticmethod
    def count_turns(request):
        in_execute = "The strategy for this work" in request.messages[0]["text"]
        return in_execute + sum(message["role"] == "assistant" for message in request.messages)

    def list_requests(self, goal):
        return [request for request in self.server.requests if get_goal(request) == goal]


def get_goal(request):
    return re.findall(r"<goal>\n(\w+)", request.messages[0]["text"])[-1]
