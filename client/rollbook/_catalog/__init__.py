"""Lists a store's runs without reading them all. The files stay the truth, and the catalog is only a cache of them."""
