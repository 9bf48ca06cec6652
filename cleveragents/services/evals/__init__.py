"""Scenarios: small tasks with known outcomes, for evaluating a model or a change to CleverAgents."""
