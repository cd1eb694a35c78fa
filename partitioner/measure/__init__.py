"""Checking and timing a bundle."""
