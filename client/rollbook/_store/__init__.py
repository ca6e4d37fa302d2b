"""A store's files: where they lie in a folder or a bucket, and their tables in Arrow."""
