"""Times quantops beside the memory floor and its peers. `python -m benchmarks --help` lists the options."""
