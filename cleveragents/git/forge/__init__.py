"""Git remotes and the APIs of their forges."""
