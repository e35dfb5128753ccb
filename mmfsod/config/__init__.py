"""Finding, loading and validating configs."""
