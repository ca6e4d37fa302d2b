"""Who may do what: tokens, their roles and projects, and whose a run is."""
