"""Stand-ins for other tuners. See docs/kernel-tuner.md."""

from spoc.compat.kernel_tuner import tune_kernel

__all__ = ["tune_kernel"]
