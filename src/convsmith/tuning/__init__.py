"""Search. The caller's process only directs it: proposing, building and timing happen in workers."""
