"""Settings that come from the environment."""

import os
from pathlib import Path


def default_cache_dir() -> Path:
    """`$SPOC_CACHE_DIR`, else the user's cache folder."""
    if folder := os.environ.get("SPOC_CACHE_DIR"):
        return Path(os.path.expanduser(folder)).absolute()
    import platformdirs

    return platformdirs.user_cache_path("spoc")


def requested_device() -> str | None:
    return os.environ.get("SPOC_DEVICE", "").strip() or None
