"""The framework that every operation is built on. Each folder beside it is one operation."""
