"""Text rendering of plans, decisions and events."""
