"""Long data: a sample to search on, and partitions whose statistics add up."""
