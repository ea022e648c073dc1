"""One kernel: its signature, its declarations and its statements."""

from __future__ import annotations

import re

from glasstile import ir
from glasstile.codegen.calls import print_call
from glasstile.codegen.dialect import Dialect
from glasstile.codegen.expressions import INLINE_NODES, ExpressionPrinter, is_scalar
from glasstile.codegen.library import TYPES
from glasstile.codegen.names import Names
from glasstile.codegen.operators import ATOM, PREFIX, SUM, Code, bitcast
from glasstile.diagnostics import NOWHERE, CompileError
from glasstile.isa.atomics import GRID_COUNTER
from glasstile.isa.nvidia.wgmma import Wgmma
from glasstile.isa.records import Precondition


def _comment(text: str) -> str:
    return "// " + re.sub(r"[^ -~]|\\|\?\?", "_", text)


class KernelPrinter(ExpressionPrinter):
    def __init__(self, program: ir.Program, kernel: ir.Kernel, dialect: Dialect, names: Names) -> None:
        super().__init__(dialect, names)
        self.program = program
        self.kernel = kernel

    def function(self, entry: str) -> str:
        kernel = self.kernel
        arguments = self.program.arguments(kernel)
        for root in (*self.program.tensors, *kernel.buffers):  # first, so that buffers have first pick of the names
            if root.base is None and root not in self.storage:
                self.storage[root] = self.names.claim(root.name)
        maps = {
            each: self.names.claim_own(f"gt_map_{self.storage.get(each.buffer.root, 'of')}")
            for each in kernel.tensor_maps
        }
        parameters = [
            f"const __grid_constant__ gt_tensor_map {maps[each]}"
            if isinstance(each, ir.TensorMap)
            else self._parameter(each)
            for each in arguments
        ]
        self.loc = kernel.loc if kernel.loc != NOWHERE else self.program.loc
        self.line(f'extern "C" __global__ void {self.dialect.attributes(kernel)} {entry}({", ".join(parameters)}) {{')
        with self.indented():
            self._declare_storage()
            self._declare_indices()
            for tensor_map, name in maps.items():
                self.line(f"const unsigned long long {self.bind(tensor_map.var)} = (unsigned long long)&{name};")
            self._body(kernel.body)
        self.unlocated("}")
        return "\n".join(self.lines)

    def _parameter(self, argument: ir.Buffer | ir.Var) -> str:
        if isinstance(argument, ir.Buffer):
            qualifier = "__restrict__ " * (argument in self.kernel.read_only)
            return f"{TYPES[argument.dtype]} *{qualifier}{self.storage[argument]}"
        return f"const {TYPES[argument.dtype]} {self.bind(argument)}"

    def _declare_storage(self) -> None:
        roots = [each for each in self.kernel.buffers if each.base is None and each.scope is not ir.Scope.GLOBAL]
        if any(root.scope is ir.Scope.SHARED for root in roots):
            self.line("extern __shared__ __align__(1024) unsigned char gt_shared[];")
            self.line("const unsigned gt_shared_base = gt_shared_address(gt_shared);")
        if GRID_COUNTER in self.kernel.buffers:
            self.line(f"unsigned *const {self.storage[GRID_COUNTER]} = gt_grid_counter();")
        calls = (stmt for stmt in ir.walk(self.kernel.body) if isinstance(stmt, ir.Call))
        accumulators = ir.roots_written(*(call for call in calls if isinstance(call.instruction, Wgmma)))
        start = self.loc
        for root in roots:
            self.loc = root.loc if root.loc != NOWHERE else start
            name, element = self.storage[root], TYPES[root.dtype]
            if root.scope is ir.Scope.SHARED:
                assert root.offset_bytes is not None, f"{root.name} has no place in shared memory"
                self.line(f"{element} *const {name} = ({element} *)(gt_shared + {root.offset_bytes});")
            elif is_scalar(root):
                self.line(f"{element} {name};")
            else:
                first = " gt_accumulator_start()" * (root in accumulators)
                self.line(f"__align__(16) {element} {name}[{max(root.size_bytes // root.dtype.bytes, 1)}]{first};")
        self.loc = start

    def _declare_indices(self) -> None:
        indices = {ir.THREAD: self.dialect.thread_index, ir.WARP_SIZE: str(self.dialect.chip.warp_size)}
        indices[ir.GRID_BLOCKS] = "gt_grid_blocks()"
        for var, text in (*indices.items(), *zip(ir.BLOCK, self.dialect.block_indices)):
            if var in self.kernel.free_vars:
                self.line(f"const {TYPES[var.dtype]} {self.bind(var)} = {text};")
        if self.kernel.bounds_thread and ir.THREAD in self.kernel.free_vars:  # NVRTC ignores the launch bounds here
            self.line(f"__builtin_assume((unsigned){self.variables[ir.THREAD]} < {self.kernel.threads}u);")

    def _body(self, body: ir.Body) -> None:
        for stmt in body:
            if stmt.loc != NOWHERE:
                self.loc = stmt.loc
            self._statement(stmt)

    def _nested(self, body: ir.Body, closing: str = "}") -> None:
        with self.indented():
            self._body(body)
        self.unlocated(closing)

    def _statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Let(var, value):
                text = self.text(value)
                self.line(f"const {TYPES[var.dtype]} {self.bind(var)} = {text};")
            case ir.Store(buffer, indices, value):
                self.line(f"{self.element(ir.Load(buffer, indices))} = {self.text(value)};")
            case ir.Move():
                self._move(stmt)
            case ir.Assume() | ir.Breakpoint() | ir.Call(Precondition()):
                pass
            case ir.Call():
                print_call(self, stmt)
            case ir.If(condition, then, otherwise):
                self.line(f"if ({self.text(condition)}) {{")
                self._nested(then, "} else {" if otherwise else "}")
                if otherwise:
                    self._nested(otherwise)
            case ir.For():
                self._for(stmt)
            case ir.While():
                self._while(stmt)
            case ir.Break() | ir.Continue() | ir.Return():
                self.line(f"{type(stmt).__name__.lower()};")
            case ir.Barrier():
                self._barrier(stmt)
            case ir.ExpandedGridBarrier(body):
                self.line("{  // a barrier for the grid")
                self._nested(body)
            case ir.Atomic():
                self._atomic(stmt)
            case ir.Assert(condition, message):
                self.line(f"if (!{self.code(condition).within(PREFIX)}) gt_trap();  {_comment(message)}")
            case _:
                message = f"a {type(stmt).__name__} statement is left in the code for {self.dialect.chip}"
                raise CompileError("invalid_ir", message, self.loc, fix="run the passes that lower it")

    def _move(self, stmt: ir.Move) -> None:
        target, size_bytes = stmt.dst.buffer, stmt.count * stmt.dst.buffer.dtype.bytes
        vector = self.dialect.vectors[size_bytes]
        to_registers, from_registers = (side.buffer.scope is ir.Scope.LOCAL for side in (stmt.dst, stmt.src))
        function = (("move", "store"), ("load", "copy"))[to_registers][from_registers]
        name = f"gt_{function}<{vector}>"
        if function == "store" and target.scope is ir.Scope.GLOBAL and not isinstance(target.shape[0], int):
            name = self.dialect.whole_stores.get(size_bytes, name)
        if stmt.evict_first:
            is_read_only = stmt.src.buffer.root in self.kernel.read_only
            name = "gt_load_evict_first" if is_read_only else "gt_load_early_evict_first"
        self.line(f"{name}(&{self.element(stmt.dst)}, &{self.element(stmt.src)});")

    def _for(self, loop: ir.For) -> None:
        extent = self.shortened(loop.extent)
        bound = self.code(extent).within(SUM)
        if extent.buffers:
            bound = self.variables[self.temporary(extent.dtype, bound)]
        if loop.unroll is not None:
            self.unlocated("#pragma unroll" if loop.unroll else f"#pragma unroll {loop.factor}")
        self.names.open_block()
        name = self.bind(loop.var)
        self.line(f"for ({TYPES[loop.var.dtype]} {name} = 0; {name} < {bound}; ++{name}) {{")
        self._nested(loop.body)
        self.names.close_block()

    def _while(self, loop: ir.While) -> None:
        if loop.condition.size <= INLINE_NODES:
            self.line(f"while ({self.text(loop.condition)}) {{")
            self._nested(loop.body)
        else:  # its temporaries are computed again for each iteration
            self.line("while (true) {")
            self._nested((ir.If(~loop.condition, (ir.Break(),)), *loop.body))

    def _barrier(self, stmt: ir.Barrier) -> None:
        threads = self.kernel.threads
        whole_warps = ir.ceildiv(threads, self.dialect.chip.warp_size) * self.dialect.chip.warp_size
        operands = (stmt.id, whole_warps if stmt.count is None else stmt.count)
        number, count = (self.text(ir.cast(ir.as_expr(each), ir.INT32)) for each in operands)
        text = self.dialect.barrier(stmt, number, count, threads)
        self.line(f"{text}  {_comment(stmt.reason)}" if stmt.reason else text)

    def _atomic(self, stmt: ir.Atomic) -> None:
        dtype = stmt.buffer.dtype
        pointer = f"&{self.element(ir.Load(stmt.buffer, stmt.indices))}"
        carrier = ir.unsigned(dtype.bits) if stmt.op in ("load", "store", "exchange") else dtype
        given = (each for each in (stmt.expected, stmt.value) if each is not None)
        values = [bitcast(self.code(each), dtype, carrier).within(ATOM) for each in given]
        result = ""
        if stmt.result is not None:
            result = self.bind(stmt.result)
            self.line(f"{TYPES[dtype]} {result};")
        if carrier == dtype:
            return self.line(self.dialect.atomic(stmt, dtype, pointer, values, result))
        text = self.dialect.atomic(stmt, carrier, f"({TYPES[carrier]} *){pointer}", values, result and "gt_bits")
        old = bitcast(Code("gt_bits"), carrier, dtype).text
        self.line(f"{{ {TYPES[carrier]} gt_bits; {text} {result} = {old}; }}" if result else text)
