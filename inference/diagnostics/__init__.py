"""What is doubtful about an optimum, or why there is none, in the user's terms."""
