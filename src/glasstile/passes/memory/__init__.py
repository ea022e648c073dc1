"""Where shared buffers lie, and the barriers and fences that order accesses to them."""
