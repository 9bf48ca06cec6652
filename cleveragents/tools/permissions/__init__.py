"""The permissions of a plan."""
