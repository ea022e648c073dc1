"""When each tile operation runs, and in which threads. `planner.py` has the pass, which goes through these in turn:

stages.py   which loops are pipelined, and how deep
loads/      which loads a producer warp makes, and which the consumers start early themselves
ordering/   the stage and order of each step, as a `LoopSchedule` (see `model/`)
expansion/  that schedule as prologue, steady state and epilogue, and a check of the result
roles/      the producer and the consumers, on mbarriers
records.py  what `kernel.schedule` shows
"""
