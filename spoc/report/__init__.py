"""Shows results to people. Nothing here is public."""
