"""The store of results, its keys and its exports. Only the caller's process opens it."""
