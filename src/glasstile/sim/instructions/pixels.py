"""Reads of a list of an image's pixels, as TMA's im2col mode makes them."""

from __future__ import annotations

import itertools

import numpy as np

from glasstile.isa.machine import Array
from glasstile.sim.engine.regions import Box, Geometry
from glasstile.sim.engine.strand import Strand
from glasstile.sim.state.events import Agent
from glasstile.sim.state.storage import BoundBuffer


def read_pixels(
    strand: Strand, place: BoundBuffer, pixels: Array, first_channel: int, channels: int, agent: Agent
) -> tuple[Array, Array | None]:
    """Return `[pixel, channel]` and its taint. Each row of `pixels` has the indices of one, and the last of those rises
    along a row of the image."""
    values, taints = [], []
    for row, members in itertools.groupby(pixels.tolist(), lambda pixel: pixel[:-1]):
        columns = np.array([pixel[-1] for pixel in members])
        first, width = int(columns[0]), int(columns[-1] - columns[0]) + 1
        geometry = Geometry(place, [*row, first, first_channel], [*[1] * len(row), width, channels])
        data, taint = Box(strand, place, geometry, (width, channels)).read(agent)
        values.append(data[columns - first])
        taints.append(None if taint is None else taint[columns - first])
    some = next((each for each in taints if each is not None), None)
    if some is None:
        return np.concatenate(values), None
    filled = [np.zeros(data.shape, some.dtype) if each is None else each for data, each in zip(values, taints)]
    return np.concatenate(values), np.concatenate(filled)
