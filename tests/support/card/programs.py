"""Runs a kernel's IR. Many programs go through each operation together, and part company where their paths do."""

import re
from dataclasses import replace

import numpy as np

from tests.support.card import ptx
from tests.support.card.arithmetic import function_for, undefined, whole
from tests.support.card.ttir import largest_tensor, read_function, read_types, value_names

_ELEMENTS_AT_ONCE = 2**16  # enough to hide Python's cost, and few enough to stay in the processor's cache


class Programs(dict):
    """The values of some programs, by name."""

    def __init__(self, launch, ids, parent=None, chosen=None):
        self.launch, self.ids, self._parent, self._chosen = launch, ids, parent, chosen

    def __missing__(self, name):
        value = self._parent[name]
        self[name] = value = value if len(value) == 1 else value[self._chosen]
        return value

    def of(self, names):
        return [self[name] for name in names]

    def by_case(self, cases, run):
        """Calls `run(programs, case)` for the programs of each case, and puts the values that it returns together."""
        if len(cases) == 1 or (cases == cases[0]).all():
            return run(self, cases[0])
        groups = [np.flatnonzero(cases == case) for case in np.unique(cases)]
        parts = [run(Programs(self.launch, self.ids[each], self, each), cases[each[0]]) for each in groups]
        merged = []
        for values in zip(*parts, strict=True):
            shape = np.broadcast_shapes(*(each.shape[1:] for each in values))
            merged.append(np.empty((len(self.ids), *shape), values[0].dtype))
            for chosen, value in zip(groups, values, strict=True):
                merged[-1][chosen] = value
        return merged


class Kernel:
    def __init__(self, text):
        function = read_function(text)
        self._parameters = function.operands
        self._dtypes = [read_types(each)[0].dtype for each in function.text.split("%")[1:]]
        self._at_once = max(_ELEMENTS_AT_ONCE // largest_tensor(text), 1)
        self._blocks = {label: (block, _steps(block)) for label, block in function.regions[0].items()}

    def run(self, launch, arguments):
        programs, count = Programs(launch, None), len(launch.waited)
        with np.errstate(all="ignore"):
            for name, dtype, value in zip(self._parameters, self._dtypes, arguments, strict=True):
                programs[name] = np.array([value]).astype(dtype)
            # A card promises no order, so the last programs go first here, which a careless kernel least expects.
            for first in reversed(range(0, count, self._at_once)):
                programs.ids = np.arange(first, min(first + self._at_once, count))
                self._enter(programs, "entry", [])
        launch.finish()

    def _enter(self, programs, label, arguments):
        block, steps = self._blocks[label]
        programs.update(zip(block.arguments, arguments, strict=True))
        for step in steps:
            step(programs)
        branch = block.operations[-1]
        if not (targets := re.findall(r"\^(\w+)(\([^)]*\))?", branch.text)):
            return []

        def follow(own, taken):
            target, passed = targets[0 if taken else 1]
            return self._enter(own, target, own.of(value_names(passed)))

        return programs.by_case(programs[branch.operands[0]] if len(targets) == 2 else [True], follow)


_ENDINGS = {"scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return", "tt.return", "cf.cond_br", "cf.br"}
_IDLE = {"ttg.barrier", "gpu.barrier", "llvm.intr.assume"}  # A program's threads are never apart here.
_IDLE |= {"tt.grid_dependency_launch_dependents"}


def _steps(block):
    return [_step(each) for each in block.operations if each.name not in _ENDINGS | _IDLE]


def _step(operation):
    results, operands = operation.results, operation.operands
    if (function := function_for(operation)) is None:
        if operation.name not in _BUILDERS:
            raise NotImplementedError(f"the simulated card does not know {operation.name}{operation.text}")
        run = _BUILDERS[operation.name](operation)
        return lambda programs: programs.update(zip(results, run(programs), strict=True))
    if len(results) > 1:
        return lambda programs: programs.update(zip(results, function(*programs.of(operands)), strict=True))

    def step(programs):
        programs[results[0]] = function(*[programs[name] for name in operands])

    return step


def _region(operation, index=0, arguments=None):
    """A function from the programs and the region's arguments to what the region yields."""
    block = operation.body(index)
    steps, names = _steps(block), block.arguments if arguments is None else arguments
    ending = [each for each in block.operations[-1:] if each.name in _ENDINGS]
    yielded = ending[0].operands if ending else []

    def run(programs, values=()):
        programs.update(zip(names, values, strict=True))
        for step in steps:
            step(programs)
        return programs.of(yielded)

    return run


def _program_place(operation):
    axis = "xyz".index(operation.text.split()[0])

    def run(programs):
        grid = programs.launch.grid
        if operation.name == "tt.get_num_programs":
            return [np.array([grid[axis]], np.int32)]
        places = np.unravel_index(programs.ids, grid, order="F")[axis].astype(np.int32)
        return [places[:1] if (places == places[0]).all() else places]

    return run


def _if(operation):
    branches = [_region(operation, index) for index in range(len(operation.regions))] + [lambda _: []]
    return lambda programs: programs.by_case(
        programs[operation.operands[0]], lambda own, taken: branches[0 if taken else 1](own)
    )


def _for(operation):
    counter, first, end, stride, *carried = operation.operands
    body = _region(operation, arguments=[counter, *carried[::2]])

    def repeat(programs, turns):
        values, start, step = programs.of(carried[1::2]), programs[first], programs[stride]
        for turn in range(turns):
            values = body(programs, [start + turn * step, *values])
        return values

    return lambda programs: programs.by_case(
        np.maximum(-((programs[first] - programs[end]) // programs[stride]), 0), repeat
    )


def _while(operation):
    test, body = _region(operation, 0, operation.operands[::2]), _region(operation, 1)
    passed = operation.body().operations[-1].operands[1:]

    def loop(programs, values):
        while (going := test(programs, values)[0]).all():
            values = body(programs, programs.of(passed))
        return programs.by_case(going, lambda own, on: loop(own, body(own, own.of(passed))) if on else own.of(passed))

    return lambda programs: loop(programs, programs.of(operation.operands[1::2]))


def _reduce_or_scan(operation):
    """Both go by halves, as a card does. Triton's sizes are powers of two."""
    combine, shape, axis = _region(operation), operation.types[0].shape, 1 + operation.number("axis")
    order = -1 if "reverse = true" in operation.text else 1

    def cut(values, *bounds):
        return [each[(slice(None),) * axis + (slice(*bounds),)] for each in values]

    def reduce(programs):
        values = [whole(each, shape) for each in programs.of(operation.operands)]
        while half := values[0].shape[axis] // 2:
            values = combine(programs, cut(values, half) + cut(values, half, None))
        return [each.squeeze(axis) for each in values]

    def scan(programs):
        values = np.broadcast_arrays(*(whole(each, shape) for each in programs.of(operation.operands)))
        values, reach = cut(values, None, None, order), 1
        while reach < shape[axis - 1]:
            later = combine(programs, cut(values, -reach) + cut(values, reach, None))
            values = [np.concatenate(pair, axis) for pair in zip(cut(values, reach), later, strict=True)]
            reach *= 2
        return cut(values, None, None, order)

    return reduce if operation.name == "tt.reduce" else scan


def _load(operation):
    (kind,) = operation.types
    nothing = undefined(replace(kind, dtype=kind.pointee))

    def run(programs):
        pointers, mask, other = (*programs.of(operation.operands), None, None)[:3]
        if mask is None or mask.all():
            return [programs.launch.load(programs.ids, pointers, kind.pointee)]
        pointers, mask, loaded = np.broadcast_arrays(pointers, mask, nothing if other is None else other)
        loaded = loaded.copy()
        loaded[mask] = programs.launch.load(programs.ids, pointers[mask], kind.pointee)
        return [loaded]

    return run


def _active(programs, operation, lanes=np.True_):
    """The pointers and values of a store or an atomic where its mask is set, and that mask."""
    pointers, values, mask = (*programs.of(operation.operands), np.True_)[:3]
    pointers, values, mask, _ = np.broadcast_arrays(pointers, values, mask, lanes)
    return pointers[mask], values[mask], mask


def _store(operation):
    def run(programs):
        programs.launch.store(programs.ids, *_active(programs, operation)[:2])
        return []

    return run


_ATOMICS = {"add": np.add, "fadd": np.add, "max": np.maximum, "min": np.minimum, "exch": lambda _, new: new}
_ATOMICS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _atomic(operation):
    update, kind = _ATOMICS[operation.text.split()[0].rstrip(",")], operation.types[-1]

    def run(programs):
        pointers, values, mask = _active(programs, operation, np.empty((len(programs.ids), *kind.shape), bool))
        found, before, waiting = np.zeros(mask.shape, kind.dtype), np.empty_like(values), np.arange(len(pointers))
        while len(waiting):  # Those that share an address take turns.
            firsts = np.unique(pointers[waiting], return_index=True)[1]
            now, waiting = waiting[firsts], np.delete(waiting, firsts)
            before[now] = programs.launch.load(programs.ids, pointers[now], kind.dtype)
            programs.launch.store(programs.ids, pointers[now], update(before[now], values[now]))
        found[mask] = before
        return [found]

    return run


def _inline_ptx(operation):
    code = re.search(r'"(.*?)"', operation.text)[1].replace("\\0A", " ")
    kinds = read_types(operation.text.rpartition("->")[2])

    def run(programs):
        operands = [whole(each, kinds[0].shape) for each in programs.of(operation.operands)]
        if code.startswith("griddepcontrol.wait"):
            programs.launch.wait(programs.ids)
        elif code.startswith("prefetch"):  # A card would forgive a stray one, but it would be a mistake.
            programs.launch.load(programs.ids, operands[0], np.dtype(np.uint8))
        elif not code.startswith("griddepcontrol.launch_dependents"):
            return ptx.evaluate(code, operands, [each.dtype for each in kinds], operation.number("packed_element"))
        return [undefined(each) for each in kinds]

    return run


def _wait(_):
    """Before Triton 3.9, this is inline PTX."""

    def run(programs):
        programs.launch.wait(programs.ids)
        return []

    return run


_BUILDERS = {
    "tt.grid_dependency_wait": _wait,
    "tt.get_program_id": _program_place,
    "tt.get_num_programs": _program_place,
    "scf.if": _if,
    "scf.for": _for,
    "scf.while": _while,
    "tt.reduce": _reduce_or_scan,
    "tt.scan": _reduce_or_scan,
    "tt.load": _load,
    "tt.store": _store,
    "tt.atomic_rmw": _atomic,
    "tt.elementwise_inline_asm": _inline_ptx,
}
