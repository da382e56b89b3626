"""Events, timers and `timed`, written once over the backends' `EVENT` and `EVENT_PAIR`."""
