"""Minibatches of transitions from a store that is larger than memory."""
