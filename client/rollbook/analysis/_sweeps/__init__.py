"""The list of runs as `rollbook runs` and the dashboard show it: filtered, sorted, and grouped with intervals."""
