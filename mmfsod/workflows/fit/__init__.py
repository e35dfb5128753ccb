"""Training on a user's labels."""
