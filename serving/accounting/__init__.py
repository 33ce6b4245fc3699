"""Keys, budgets and charges, as the pipeline sees them."""
