"""Subplans and attempts, which run concurrently in separate processes."""
