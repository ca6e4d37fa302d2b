"""What every other package builds on: errors, limits, times, and the record of what could not be kept."""
