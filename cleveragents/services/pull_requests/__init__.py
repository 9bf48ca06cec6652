"""Publishing plans as pull requests."""
