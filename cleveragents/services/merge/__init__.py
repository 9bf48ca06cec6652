"""Applying a plan to its target, syncing it, and cancelling or reverting it."""
