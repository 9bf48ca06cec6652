"""Machine-local plan state, which is stored outside git."""
