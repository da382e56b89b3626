"""Tuning on a Dask cluster. All but the folder `worker` runs in the caller's process."""
