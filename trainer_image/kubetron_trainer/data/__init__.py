"""From the sources of a recipe to the micro-batches of a rank."""
