"""Counts the launches, the bytes and the waits for the host in a program compiled for a GPU.

It reads the scheduled HLO. A loop's body counts once per iteration.
"""

import dataclasses
import math
import re

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$", re.M)
_ARRAY = re.compile(r"[a-z]+(\d*)\w*\[([\d,]*)\]")

# These only name, group or await memory. Every other instruction is a launch.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_FREE |= {"after-all", "add-dependency"}
_PARTIAL_READS = {"gather", "dynamic-slice", "slice"}
_PARTIAL_WRITES = {"scatter": 2, "dynamic-update-slice": 1}  # Which operand is written.


@dataclasses.dataclass
class Counts:
    launches: int = 0
    bytes: int = 0
    waits: int = 0  # Branches, and loops whose length is not known when compiling.

    def add(self, other, times=1):
        self.launches += times * other.launches
        self.bytes += times * other.bytes
        self.waits += times * other.waits


@dataclasses.dataclass
class _Instruction:
    bytes: int
    opcode: str
    operands: list
    attributes: str

    def get_attribute(self, name):
        return re.search(rf"\b{name}=%?([\w.-]+)", self.attributes)[1]


def count_operations(text):
    """Returns the `Counts` of `compiled.as_text()`."""
    computations, entry = {}, None
    for is_entry, name, body in _COMPUTATION.findall(text):
        computations[name] = {
            op_name: _Instruction(
                _count_shape_bytes(shape), opcode, re.findall(r"%([\w.-]+)", operands), rest
            )
            for op_name, shape, opcode, operands, rest in _INSTRUCTION.findall(body)
        }
        entry = name if is_entry else entry
    return _count_computation(computations, entry)


def _count_shape_bytes(shape):
    return sum(
        math.prod(int(n) for n in sizes.split(",") if n) * int(bits or 8) // 8
        for bits, sizes in _ARRAY.findall(shape)
    )


def _count_computation(computations, name):
    total, instructions = Counts(), computations[name]
    for op in instructions.values():
        if op.opcode in _FREE or op.opcode.endswith("-done"):
            continue
        if op.opcode == "call":
            total.add(_count_computation(computations, op.get_attribute("to_apply")))
        elif op.opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.attributes)
            total.add(
                _count_computation(computations, op.get_attribute("body")),
                int(trips[1]) if trips else 1,
            )
            total.waits += not trips
        elif op.opcode == "conditional":
            total.waits += 1
        elif op.opcode == "fusion":
            total.add(Counts(1, _count_accessed_bytes(computations, op)))
        else:
            total.add(Counts(1, op.bytes + sum(instructions[x].bytes for x in op.operands)))
    return total


def _count_accessed_bytes(computations, fusion):
    """Returns the bytes that a kernel accesses. For a gather or scatter, only the slices count."""
    inner, total = computations[fusion.get_attribute("calls")], fusion.bytes

    def find_parameter(name):
        while inner[name].opcode in ("bitcast", "reshape"):
            name = inner[name].operands[0]
        return name if inner[name].opcode == "parameter" else None

    fully_read = set()
    for op in inner.values():
        if op.opcode in ("parameter", "bitcast", "reshape", "constant"):
            continue
        if op.opcode == "fusion":  # One phase of a kernel that has several.
            total += _count_accessed_bytes(computations, op) - op.bytes
            continue
        partial = op.opcode in _PARTIAL_READS or op.opcode in _PARTIAL_WRITES
        fully_read |= set(map(find_parameter, op.operands[partial:]))
        if op.opcode in _PARTIAL_READS and find_parameter(op.operands[0]):
            total += op.bytes
        elif op.opcode in _PARTIAL_WRITES and find_parameter(op.operands[0]):
            total += inner[op.operands[_PARTIAL_WRITES[op.opcode]]].bytes - op.bytes
    return total + sum(inner[name].bytes for name in fully_read - {None})
