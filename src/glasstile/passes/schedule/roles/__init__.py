"""Warp specialisation on mbarriers: the producer, the consumers, and their registers and shared memory."""
