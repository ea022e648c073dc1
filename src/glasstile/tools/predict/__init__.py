"""A kernel's time without a GPU. `prediction.py` takes each launch's final IR through these in turn:

values.py          the integers that steer it, on real data where there is some
survey.py          how often each branch and loop body runs: in the threads of one block, and in many blocks
accesses.py        what each access costs in sectors and bank passes
instructions.py    the instructions that each statement becomes
launch.py          all of those for one launch
steps.py           the code of each warpgroup as timed steps, at the rates of `analysis/cost.py`
caches.py          which of the bytes miss L2, and how long each transfer takes
multiprocessor.py  those steps run against each other on one multiprocessor
estimate.py        from that multiprocessor to the whole grid

`findings.py` runs the model again without each slowness, and ranks them by the time that this saves.
"""
