"""How large a program may be. Each limit is well above real use, and passing one is a quick, located error."""

TILE_ELEMENTS = 1 << 22  # of one shared buffer or fragment
LOCAL_ELEMENTS = 1 << 16  # of one thread's private array
PARALLEL_ITERATIONS = 1 << 26  # of one T.Parallel or tile operation with static extents
RANK = 16
STATEMENTS = 50_000  # in a function, once macros and compile-time loops are expanded
EXPANSIONS = 100_000  # iterations of compile-time loops and calls of macros, together
UNROLLED_TRIPS = 1 << 16  # of T.unroll and T.vectorized loops, nested ones multiplied
NESTING = 64  # run-time loops and branches inside one another
MACRO_DEPTH = 64
LAUNCHES = 1024
STAGES = 64
INLINE_NODES = 96  # a larger expression is given a name, which keeps every expression shallow
HOST_NODES = 256  # outside a kernel nothing can be named, so there this is the largest expression
