"""Decides from the files of a store whether it takes a writer, and which journal that writer belongs to."""
