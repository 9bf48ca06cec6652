"""Running, stopping, steering and replaying a plan."""
