"""Memory for the arrays of a step."""
