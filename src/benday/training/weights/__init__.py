"""Which of a model's constants are weights, and which of those are trained."""
