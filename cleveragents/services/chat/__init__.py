"""Conversations about the repo."""
