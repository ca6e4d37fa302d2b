"""What the page asks of the store. Each query takes the reader and its arguments, and gives plain values."""
