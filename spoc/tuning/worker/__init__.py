"""The inside of a worker process, where candidates are compiled, run, checked and timed."""
