"""opmill beside its peers, in one run, with every answer checked: `python -m benchmarks -h`."""
