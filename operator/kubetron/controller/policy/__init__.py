"""Pure functions from an observation to a run's status and next action."""
