"""What the pods of the prepare and export stages run. `kubetron.stages` has their contract.

Both do what a training pod would, with the same functions, as a lone rank that has no device.
"""
