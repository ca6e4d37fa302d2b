"""TensorBoard's event files: one reader, for `init(tensorboard=)` and for `rollbook import`."""
