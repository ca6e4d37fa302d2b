"""Values as columns of NumPy arrays: their types, how these are inferred, and their text form."""
