"""The parts of gpu_peers.py. `worker` and all that it imports run in a peer's environment, which may lack treedraft."""
