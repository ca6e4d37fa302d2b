"""One run's scores and other values along its clock, as the catalog and the analysis both take them."""
