"""One offline HTML page about a kernel. Python gathers the facts as JSON, and the scripts in `page/` draw them."""

from glasstile.tools.inspect.report.document import embedded, is_report, write
from glasstile.tools.inspect.report.facts import measured, sampled
from glasstile.tools.inspect.report.times import timing

__all__ = ["embedded", "is_report", "measured", "sampled", "timing", "write"]
