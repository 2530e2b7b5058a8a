"""What the pods of `kubetron doctor` run in the launcher's place. They measure, and the command judges."""
