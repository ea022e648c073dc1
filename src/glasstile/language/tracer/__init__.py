"""The state of a trace, and the values and buffers that a traced program handles."""
