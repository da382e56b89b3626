"""Tuning on many devices: several of this machine's, or those of a Dask cluster's workers."""
