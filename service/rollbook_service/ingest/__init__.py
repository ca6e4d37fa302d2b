"""Takes batches into journals, and turns journals into Parquet. A server and a trainer with a folder both run it."""
