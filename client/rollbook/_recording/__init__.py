"""From a training loop to sealed batches."""
