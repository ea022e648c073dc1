"""One interpreter for the IR at every stage, and the checks that go with it. See docs/simulator.md."""

from glasstile.sim.engine.watch import Edge
from glasstile.sim.simulator import Simulator
from glasstile.sim.state.settings import Access, Settings

__all__ = ["Access", "Edge", "Settings", "Simulator"]
