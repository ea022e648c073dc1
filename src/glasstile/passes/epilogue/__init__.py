"""How results leave a block: through shared memory, and by TMA."""
