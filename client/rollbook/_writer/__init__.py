"""A process's connection to a run: its settings, its background worker, and how it ends."""
