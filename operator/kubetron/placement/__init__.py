"""Which node each pod should have, from the traffic between ranks and a snapshot of the cluster. Pure."""
