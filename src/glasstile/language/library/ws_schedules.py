"""TileLang's description of how to split a kernel into roles. The kernel means the same without it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from enum import Enum
from typing import Any, ClassVar

from glasstile.diagnostics import remark
from glasstile.diagnostics.frozen import frozen
from glasstile.language.tracer.tracing import error, here

WSID = "tl.ws_op_id"  # the key of `annotations` that names a line
WSSyncKind = Enum("WSSyncKind", ["PRODUCER_ACQUIRE", "PRODUCER_COMMIT", "CONSUMER_WAIT", "CONSUMER_RELEASE"])


@frozen
class WSRole:
    name: str
    _: KW_ONLY
    warps_lo: int
    warps_hi: int
    max_nreg: int = 0


@frozen
class WSPipeline:
    name: str
    buffers: Sequence[Any]
    depth: int


@frozen
class WSOpRef:
    id: str


@frozen
class WSSync:
    kind: WSSyncKind
    pipeline: str
    stage: int = 0

    @classmethod
    def producer_acquire(cls, pipeline: str, stage: int = 0) -> WSSync:
        return cls(WSSyncKind.PRODUCER_ACQUIRE, pipeline, stage)

    @classmethod
    def producer_commit(cls, pipeline: str, stage: int = 0) -> WSSync:
        return cls(WSSyncKind.PRODUCER_COMMIT, pipeline, stage)

    @classmethod
    def consumer_wait(cls, pipeline: str, stage: int = 0) -> WSSync:
        return cls(WSSyncKind.CONSUMER_WAIT, pipeline, stage)

    @classmethod
    def consumer_release(cls, pipeline: str, stage: int = 0) -> WSSync:
        return cls(WSSyncKind.CONSUMER_RELEASE, pipeline, stage)


@frozen
class WSScope:
    ROOT: ClassVar[str] = "tl.ws_scope_root"
    id: str
    bodies: Mapping[str, Sequence[Any]]


@frozen
class WSSchedule:
    num_warps: int
    roles: Sequence[WSRole]
    pipelines: Sequence[WSPipeline]
    scopes: Sequence[WSScope]


def annotate_ws_schedule(schedule: WSSchedule) -> None:
    """Leave a remark: the compiler chooses the roles and stages itself."""
    if not isinstance(schedule, WSSchedule):
        raise error("type", f"expected a `T.WSSchedule`, not `{schedule!r}`")
    message = "this schedule is not followed: the compiler chooses the roles; to choose them yourself, use `T.ws`"
    remark("producer", "schedule-ignored", message, here(), slow=True)
