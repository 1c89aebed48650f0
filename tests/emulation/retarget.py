"""Turn the LLVM module of a GPU kernel into code for the host, which calls `machine.c` for what only a GPU has."""

import ctypes
import re
from functools import cache
from typing import Any, NamedTuple

from treadle.backends.cpu.target import host, link, llvm

_POINTER = re.compile(r"\s*(%[\w.]+) = inttoptr (i64 \S+) to (ptr(?: addrspace\(1\))?)$")
_WRITE = re.compile(r"(store|atomicrmw|cmpxchg|load volatile) .*ptr addrspace")
_SHARED = re.compile(r"(%\w+) = getelementptr i8, (ptr addrspace\(3\)) @shared, (i64 \S+)$")
_RED = re.compile(r'call void asm sideeffect "red\.relaxed\.gpu\.global\.add.*"\(ptr addrspace\(1\) (%\w+), (.*)\)')
_MMA = re.compile(r"declare (.*) @emulated_(mma_m16n8k16_row_col_(f32_f32|bf16))\((.*)\)")


class HostKernel(NamedTuple):
    library: Any
    entry: str
    argument_sizes: list[int]


def retarget(text, machine):
    [(entry, parameters)] = re.findall(r"define ptx_kernel void @(\w+)\((.*)\)", text)
    sizes = [int(count) * int(bits) // 8 for count, bits in re.findall(r"byval\(\[(\d+) x i(\d+)\]\)", parameters)]
    text = re.sub(r"ptx_kernel |byval\(\[\d+ x i\d+\]\) align 8 ", "", text)
    text = re.sub(r"@llvm\.nvvm\.([\w.]+)", lambda found: f"@emulated_{found[1].replace('.', '_')}", text)
    text = text.replace("@vprintf", "@emulated_vprintf").replace("@llvm.fmuladd", "@llvm.fma")
    text = text.replace("@cudaGraphSetConditional", "@emulated_set_conditional")
    text = _MMA.sub(_mma_through_memory, text).replace("@emulated_mma_", "@mma_")
    text = _RED.sub(_as_atomics, text)
    lines = list(_with_checked_accesses(text.splitlines()))
    declarations = dict.fromkeys(line for line in lines if line.startswith("declare"))
    text = "\n".join([*(line for line in lines if line not in declarations), *declarations])
    names = set(re.findall(r"@(emulated_\w+)", text))
    imports = {name: ctypes.cast(getattr(machine, name), ctypes.c_void_p).value for name in names}
    module = llvm().parse_assembly(text)
    module.triple, module.data_layout = host().triple, str(_compiler().target_data)
    module.verify()
    return HostKernel(link(_compiler().emit_object(module), [entry], imports), entry, sizes)


def _as_atomics(instruction):
    """Each float is added by itself, but the address must be aligned for all of them."""
    pointer, terms = instruction[1], instruction[2].split(", ")
    kind = terms[0].split()[0]
    size = 4 if kind == "float" else 8
    return "\n".join(
        f"{pointer}.{k} = getelementptr {kind}, ptr addrspace(1) {pointer}, i32 {k}\n"
        f"atomicrmw fadd ptr addrspace(1) {pointer}.{k}, {term} monotonic, align {size * (1 if k else len(terms))}"
        for k, term in enumerate(terms)
    )


def _mma_through_memory(declaration):
    """C cannot take or return these registers as LLVM passes them, so it gets an array of the ten."""
    result, name, kind, types = declaration.groups()
    params = [f"{each} %r{k}" for k, each in enumerate(types.split(", "))]
    stores = "".join(
        f"%at{k} = getelementptr i32, ptr %registers, i32 {k}\nstore {param}, ptr %at{k}, align 4\n"
        for k, param in enumerate(params)
    )
    return f"""declare void @emulated_mma(ptr, ptr, i32)
declare ptr @llvm.returnaddress(i32)
define internal {result} @{name}({", ".join(params)}) {{
%registers = alloca [10 x i32]
{stores}%site = call ptr @llvm.returnaddress(i32 0)
call void @emulated_mma(ptr %site, ptr %registers, i32 {int(kind == "bf16")})
%sums = load {result}, ptr %at6, align 4
ret {result} %sums
}}"""


def _with_checked_accesses(lines):
    """Each access makes its own pointer from an integer, and is the next thing to state an alignment."""
    yield "declare ptr @emulated_access(i64, i64, i32, i32)"
    yield "declare void @emulated_pause()"
    yield "declare ptr @emulated_shared_access(i64, i64)"

    def access(number):
        return next(lines[k] for k in range(number, len(lines)) if ", align " in lines[k])

    def alignment(number):
        return re.search(r", align (\d+)", access(number))[1]

    def use(number):
        return 1 if "!invariant.load" in access(number) else 0 if "= load " in access(number) else 2

    for number, line in enumerate(lines):
        if found := _POINTER.match(line):
            name, address, kind = found.groups()
            facts = f"i64 {alignment(number)}, i32 {int(kind != 'ptr')}, i32 {use(number)}"
            line = f"{name} = call {kind} @emulated_access({address}, {facts})"
        elif found := _SHARED.match(line):
            line = f"{found[1]} = call {found[2]} @emulated_shared_access({found[3]}, i64 {alignment(number)})"
        elif _WRITE.search(line):
            yield "call void @emulated_pause()"
        yield line


@cache
def _compiler():
    """Without optimisation each call stays where it is, as a barrier must, and compiling takes half the time."""
    target = llvm().Target.from_triple(host().triple)
    return target.create_target_machine(host().cpu, host().features, opt=0, reloc="pic", codemodel="small")
