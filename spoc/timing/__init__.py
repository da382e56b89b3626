"""Events, timers and `timed`, written once over the backends' `EVENT` and `EVENT_PAIR`."""

from spoc.timing.calls import cpu_time, cpu_timed, time, timed
from spoc.timing.events import DeviceEvent, create_event, destroy_event, record_event, synchronize_event
from spoc.timing.timers import Timer, create_timer, timer_destroy, timer_elapsed_ms, timer_start, timer_stop

__all__ = [
    "DeviceEvent",
    "Timer",
    "cpu_time",
    "cpu_timed",
    "create_event",
    "create_timer",
    "destroy_event",
    "record_event",
    "synchronize_event",
    "time",
    "timed",
    "timer_destroy",
    "timer_elapsed_ms",
    "timer_start",
    "timer_stop",
]
