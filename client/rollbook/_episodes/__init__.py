"""From a stream's calls to its rows: the splitters find episodes and lives, and the accumulator sums them up."""
