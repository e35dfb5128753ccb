"""Model files, checkpoints and run directories."""
