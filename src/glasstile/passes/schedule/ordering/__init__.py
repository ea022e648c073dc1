"""The stage and order of each step of one loop, from its dependence graph and the cost model."""
