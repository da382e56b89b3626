"""The conformance suite for backends, and Hypothesis strategies for device data.

Run it on every device present with `pytest --pyargs spoc.testing`; add `-k NAME` for one backend.
"""

from spoc.testing.delay import Delay
from spoc.testing.strategies import device_dtypes, host_arrays

__all__ = ["Delay", "device_dtypes", "host_arrays"]
