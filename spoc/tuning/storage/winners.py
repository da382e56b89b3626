"""Finds winners in the store."""

from typing import Any

from spoc.device import Device
from spoc.tuning.storage.database import Store, StoredRun


def chosen_finalist(run: StoredRun, threshold: float) -> int:
    """The best, unless it gains too little over the default."""
    best = run.finalists[0].score
    for position, finalist in enumerate(run.finalists):
        if finalist.params == run.default_params and finalist.score - best < threshold * abs(best):
            return position
    return 0


def winning_params(run: StoredRun, threshold: float) -> dict[str, Any]:
    return dict(run.finalists[chosen_finalist(run, threshold)].params)


def runs_of(store: Store, device: Device) -> list[StoredRun]:
    """Under any version of its driver."""
    return store.runs(backend=str(device.backend), platform=device.info.platform, device_name=device.name)
