"""The schema of a TrainingRecipe, one file for each group of fields."""
