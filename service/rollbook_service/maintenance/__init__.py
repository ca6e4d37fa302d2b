"""Verifies and deletes the runs of a store."""
