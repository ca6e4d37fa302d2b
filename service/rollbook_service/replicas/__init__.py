"""Several servers behind one address, over one store. docs/replicas.md says why each row is stored once."""
