"""The passes of a timed build, which `kernel.timeline` makes. No other build runs them.

spans.py    what kind of work a statement is, and what a wait waits for
stamps.py   reads the clock wherever that changes
anchors.py  keeps each span's time on its own side of the stamp that ends it
"""
