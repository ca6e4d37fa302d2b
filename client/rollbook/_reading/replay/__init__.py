"""Plays a recorded episode again in an env, and checks it against the record."""
