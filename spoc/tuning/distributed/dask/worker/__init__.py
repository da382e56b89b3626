"""This runs in a Dask worker, which in turn is the parent of spoc's own worker processes."""
