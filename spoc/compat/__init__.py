"""Stand-ins for other tuners."""
