import os

# The benchmarks read their size when they are imported, and so do the processes that they start.
os.environ["BENCH_SIZE"] = "tiny"
