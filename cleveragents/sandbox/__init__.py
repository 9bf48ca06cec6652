"""Plan worktrees, and the confinement of commands that run in them."""
