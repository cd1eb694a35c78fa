"""Sweeps every operator that may enter an engine: python -m bench.sweep [--cases N] [OP...]"""

from tests.support.sweep.command import main

if __name__ == "__main__":
    raise SystemExit(main())
