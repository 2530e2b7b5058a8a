"""Everything that uses or overrides the internals of Megatron and torch."""
