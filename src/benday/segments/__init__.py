"""Models whose shapes depend on data, run as several programs."""
