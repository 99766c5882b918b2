"""The samplers, and the checks that each result must pass."""
