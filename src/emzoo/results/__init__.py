"""The records of what was found, and what can be asked of them. They know nothing of who shows them."""
