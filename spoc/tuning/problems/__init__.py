"""What is tuned: a user's kernel or function. This runs in the caller's process."""
