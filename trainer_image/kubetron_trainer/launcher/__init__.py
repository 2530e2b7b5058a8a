"""Starts, watches and restarts a pod's workers. It imports neither torch nor Kubernetes.

Every pod runs a member, and pod 0 also runs the leader. When all members have joined, the leader opens a
generation. When anything goes wrong it ends the generation: members kill their workers and join again.
So the survivors keep their pods, and training needs no operator.
"""
