"""Reads what an env's wrappers say about it, without stepping or changing it."""
