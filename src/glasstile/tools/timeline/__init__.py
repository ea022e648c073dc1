"""`kernel.timeline`: what each role of a block does when.

events.py    the result, and its summary as text
lanes.py     events, arranged for a picture and summed by line
sources.py   runs a timed build, or asks for a prediction
builds.py    chooses the timed build that is most like the plain one
decode.py    from the buffer of a timed build to events
perfetto.py  the file that `timeline.save` writes
"""
