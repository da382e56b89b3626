"""Profiles an unchanged program.

It runs in a Python of its own, and sends its events down a pipe as it goes, so that they outlive a crash.
"""
