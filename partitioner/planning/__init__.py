"""Deciding where each node runs, and what crosses between blocks."""
