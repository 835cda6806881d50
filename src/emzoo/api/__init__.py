"""The calls that users make, and the objects that they get back."""
