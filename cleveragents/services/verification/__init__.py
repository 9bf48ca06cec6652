"""Running a plan's checks and collecting their verdicts."""
