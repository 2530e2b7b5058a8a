"""The backends: kinds of workload that all do one thing, which is to keep N indexed pods alive.

To add one, subclass `Backend` in a file here and list it in `registry.BACKENDS`. Then add its name to the
schema's `BackendName` and `BACKEND_NAMES`, and let the chart's role make, read and delete its kind.
"""
