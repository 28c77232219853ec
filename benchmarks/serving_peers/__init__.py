"""What `benchmarks/serving.py` needs to run other servers beside this one."""
