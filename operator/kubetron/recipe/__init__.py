"""What a user writes: the schema, the presets, and how they merge into one resolved recipe."""
