"""Speed against the best peers. Run with ``uv run python -m tests.benchmarks``."""
