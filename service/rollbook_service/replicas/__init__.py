"""Several servers behind one address, over one store. The package `ownership` says why each row is stored once."""
