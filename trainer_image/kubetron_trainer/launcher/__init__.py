"""The launcher, which starts, watches and restarts a pod's workers. It imports neither torch nor Kubernetes.

Every pod runs an agent, and pod 0 also runs the leader; the other pods are followers. When all agents have
joined the rendezvous, the leader opens a generation: one start of all workers. On a fault it closes the
generation, and the agents kill their workers and join again. So the survivors keep their pods, and training
needs no operator.
"""
