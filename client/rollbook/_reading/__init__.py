"""From a store to tables, rollouts and Q-tables."""
