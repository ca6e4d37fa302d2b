"""What `rollbook.open` returns, and the questions that span a store's runs."""
