"""The placers, which admit a run and give its pods their nodes.

To add one, subclass `Placer` or `PodGroupPlacer` in a file here and list it in `registry.PLACERS`. Then add
its name to the schema's `PlacerName` and `GROUPINGS`, and give the chart's role the kinds that it uses.
"""
