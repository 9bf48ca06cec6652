"""The plan model: its record, branch, ChangeSet, local state and history."""
