"""What the SDK, the service and the reader agree on: values, columns, batches, logs and the store."""
