"""Which components are exchangeable, and the order in which they are reported."""
