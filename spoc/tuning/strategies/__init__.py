"""Which candidate to try next. This runs in the caller's process, and needs no device."""
