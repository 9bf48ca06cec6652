"""Objects, refs and merges."""
