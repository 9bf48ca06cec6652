"""Clean-up and diagnosis."""
