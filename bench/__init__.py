"""Long runs, whose results are in docs/benchmarks.md. Run each with `python -m bench.NAME`."""
