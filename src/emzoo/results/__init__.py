"""The records of what was fitted, and what can be asked of them. They know nothing of who shows them."""
