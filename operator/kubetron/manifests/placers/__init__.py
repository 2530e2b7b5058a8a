"""The placers, which admit a run and give its pods their nodes.

To add one, subclass `Placer` in a file here and list it in `registry.PLACERS`. Then add its name to the
schema's `PlacerName` and `GROUPINGS`, and let the chart's role read the objects of its `WaitQuery`.
"""
