"""The operator: a thin shell of kopf and API calls around the pure `policy`."""
