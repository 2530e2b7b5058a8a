"""Everything that uses, overrides or patches the internals of Megatron and torch.

The other packages reach those internals only through the public names here, so this package is what an
upgrade of either must check: see docs/megatron-upgrade.md.

`cpu` runs before Megatron is imported, and so this file imports nothing.
"""
