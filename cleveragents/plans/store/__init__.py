"""Find and load plans."""
