"""What several tests share. None of it uses the product's own code to work out a result."""
