"""The one owner of the parallel arithmetic, shared by the operator and the trainer."""
