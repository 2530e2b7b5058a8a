"""From a recipe to the part of a Megatron model that one rank holds."""
