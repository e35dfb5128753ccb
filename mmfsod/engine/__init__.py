"""Training: the runner, its loop, hooks and optimizers."""
