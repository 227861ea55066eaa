"""Learning results: each module is one command, and saves one plot for docs/results.md."""
