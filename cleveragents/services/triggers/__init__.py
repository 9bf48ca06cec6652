"""Plans that git hooks and file changes start automatically."""
