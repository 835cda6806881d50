"""What wraps a step: starts, acceleration, stopping, and the choice among the optima reached."""
