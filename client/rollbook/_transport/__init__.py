"""From sealed batches to their acknowledgement."""
