"""Device memory. A region is its address."""

from cuda.bindings import driver as cu

from spoc_cuda.driver import Driver


class Memory:
    def __init__(self, driver: Driver, num_bytes: int) -> None:
        self._driver = driver
        self._address = int(driver.call_despite_capture(cu.cuMemAlloc, num_bytes))

    def region(self, offset: int, num_bytes: int) -> int:
        return self._address + offset

    expose = region

    def free(self) -> None:
        self._driver.call(cu.cuMemFree, self._address)
