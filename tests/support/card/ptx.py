"""The few PTX instructions that kernels write inline, as the PTX manual defines them."""

import numpy as np


def _lop3(a, b, c, table):
    """Each bit of the result is the table's bit whose number is spelled by those of a, b and c."""
    result = np.uint32(0)
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _prmt(a, b, selector):
    """Each nibble of the selector picks one of the eight bytes, and its top bit asks for that byte's sign instead."""
    both, result = a.astype(np.uint64) | b.astype(np.uint64) << 32, np.uint32(0)
    for place in range(4):
        nibble = selector >> 4 * place & 15
        byte = (both >> 8 * (nibble & 7) & 255).astype(np.uint32)
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


_INSTRUCTIONS = {"shr.u32": np.right_shift, "shl.b32": np.left_shift, "lop3.b32": _lop3, "prmt.b32": _prmt}
_INSTRUCTIONS |= {"and.b32": np.bitwise_and, "or.b32": np.bitwise_or, "mov.b32": lambda a: a}


def evaluate(code, operands, dtypes, packed):
    """Every operand and result fills one 32-bit register with `packed` neighbouring elements."""
    assert {packed * each.dtype.itemsize for each in operands} | {packed * each.itemsize for each in dtypes} == {4}
    registers = {
        f"${len(dtypes) + index}": np.ascontiguousarray(each).view(np.uint32) for index, each in enumerate(operands)
    }
    for statement in code.strip("{} ;\n").split(";"):
        name, target, *sources = statement.replace(",", " ").split()
        if name != ".reg":
            values = (registers[each] if each in registers else np.uint32(int(each, 0)) for each in sources)
            registers[target] = _INSTRUCTIONS[name](*values)
    return [registers[f"${index}"].view(dtype) for index, dtype in enumerate(dtypes)]
