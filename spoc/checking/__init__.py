"""Tells whether outputs are right: tolerances, checksums, and copies of any library's arrays."""
