"""Workflows that the command line, the API, chat, triggers and evals share."""
