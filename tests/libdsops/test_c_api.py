"""libdsops as a C program meets it, and as the table, the manifest and the manual describe it."""

import ctypes
import os
import re
import sys
from pathlib import Path

import pytest
import tomli
import torch
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st

import dsops
from dsops import _selftest
from dsops._core import launch, plans, registry
from dsops._core.registry import OPS
from op_builder.build import CSRC
from support import ROOT, run

LIBRARY = Path(dsops.__file__).parent / "lib/libdsops_cpu.so.0"
KERNELS = [name for name, op in OPS.items() if op.has_kernel and op.kernel_name is None]


def test_a_c_program_runs_a_norm_with_no_python(tmp_path):
    strict = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{CSRC}")
    link = (
        LIBRARY,
        f"-Wl,-rpath,{LIBRARY.parent}",
        f"-Wl,-rpath-link,{sys.prefix}/lib",
        "-o",
        tmp_path / "norm",
    )
    run(os.environ["CC"], *strict, ROOT / "examples/norm.c", *link)
    assert run(tmp_path / "norm").stdout == "1 2 3 4\n0 0 0 8\n"
    assert not re.search("libpython|libtorch|libc10", run("ldd", tmp_path / "norm").stdout)


def test_the_table_the_library_and_the_manifest_have_the_same_ops():
    modules = tomli.loads((ROOT / "recipe-gen.toml").read_text())["modules"]
    (declared,) = (module for module in modules if module.get("output") == "libdsops")
    assert declared["functions"] == [
        f"dsops_{name}_{{dtype}}" for name in sorted([*KERNELS, "adamw"])
    ]
    assert declared["dtypes"] == list(launch.DTYPES.values())
    with LIBRARY.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        exported = {symbol.name for symbol in symbols if symbol.name.startswith("dsops_")}
    names = {f.format(dtype=d) for f in declared["functions"] for d in declared["dtypes"]}
    assert exported == names | {"dsops_cpu_run", "dsops_cpu_isa"}


def test_the_selftest_launches_every_op(monkeypatch):
    launched, real_make_plan = set(), plans.make_plan

    def recording_make_plan(op, args):
        launched.add(op.name)
        return real_make_plan(op, args)

    # A call that cannot be scanned reuses no plan, so every launch makes one.
    monkeypatch.setattr(plans, "scan", lambda args: None)
    monkeypatch.setattr(registry, "scan", lambda args: None)
    monkeypatch.setattr(plans, "make_plan", recording_make_plan)
    for label, check in _selftest.checks("cpu"):
        if "fp32, width 77" in label:
            check()
    assert launched == {name for name, op in OPS.items() if op.has_kernel}


def test_the_manual_names_each_argument_of_each_forward_op():
    rows = re.findall(
        r"^\| `(\w+)` \|(.*)", (ROOT / "docs/reference/libdsops.md").read_text(), re.M
    )
    documented = {name: set(re.findall(r"`(\w+)`", row)) for name, row in rows if name in OPS}
    for_gradients = re.compile(r".*_backward|scale_gradient|fp8_transpose.*")
    assert set(documented) == {name for name in KERNELS if not for_gradients.fullmatch(name)}
    for name, words in documented.items():
        op = OPS[name]
        passed = [a.name for a in (*op.arguments, *op.outputs) if getattr(a, "to_number", True)]
        if op.scratch_size:
            passed.append("scratch")
        assert set(passed) <= words, name


def structure(*fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


SIZES = ctypes.POINTER(ctypes.c_int64)
View = structure(
    ("data", ctypes.c_void_p),
    ("dtype", ctypes.c_int),
    ("ndim", ctypes.c_int),
    ("shape", SIZES),
    ("strides", SIZES),
)
Arg = structure(
    ("name", ctypes.c_char_p), ("view", ctypes.POINTER(View)), ("number", ctypes.c_double)
)
Stream = structure(("device", ctypes.c_int), ("handle", ctypes.c_void_p), ("threads", ctypes.c_int))
Status = structure(("code", ctypes.c_int), ("message", ctypes.c_char * 252))


def view(tensor, **changed):
    _, dtype, shape, strides = launch.tensor_view("", tensor)
    fields = {"data": tensor.data_ptr(), "dtype": dtype, "ndim": len(shape)}
    fields |= {"shape": shape, "strides": strides} | changed
    for name in ("shape", "strides"):
        fields[name] = (ctypes.c_int64 * len(shape))(*fields[name])
    return View(**fields)


def call(op, **values):
    def arg(name, value):
        value = view(value) if isinstance(value, torch.Tensor) else value
        if isinstance(value, View):
            return Arg(name.encode(), ctypes.pointer(value))
        return Arg(name.encode(), None, value)

    function = ctypes.CDLL(LIBRARY).dsops_cpu_run
    function.restype = Status
    args = [arg(name, value) for name, value in values.items() if value is not None]
    status = function(op.encode(), (Arg * len(args))(*args), len(args), Stream())
    return status.code, status.message.decode()


X, TABLE = torch.ones(2, 3, 4, 8), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("op", "changed", "message"),
    [
        ("nrom", {}, "op is 'nrom'"),
        ("norm", {"x": None}, "x is missing"),
        ("norm", {"x": X.long()}, "x has another dtype; expected fp32 or fp16 or bf16"),
        ("norm", {"x": view(X, dtype=99)}, "x has another dtype"),
        ("norm", {"x": torch.ones(())}, "x has no dimensions"),
        ("norm", {"x": view(X, data=None)}, "x has data that is null"),
        ("norm", {"x": view(X, data=X.data_ptr() + 1)}, "x has data that is null, or not aligned"),
        ("norm", {"x": view(X, shape=(2, -3, 4, 8))}, "x has no shape, a negative size"),
        ("norm", {"x": view(X, shape=(2**40, 2**40, 4, 8))}, "x has no shape"),
        ("norm", {"x": torch.ones(2, 3, 8, 4).mT}, "x has gaps in its last dimension"),
        ("norm", {"x": torch.ones((3,) * 7 + (2,))[(slice(2),) * 7]}, "x has over 6 leading"),
        ("norm", {"y": X[:1]}, "y has 96 elements; expected 192"),
        ("norm", {"y": X.transpose(0, 1)}, "y has gaps"),
        ("norm", {"weight": torch.ones(8).half()}, "weight has another dtype; expected fp32"),
        ("norm", {"weight": 1.0}, "weight is missing; expected a view"),
        ("norm", {"wieght": torch.ones(8)}, "wieght is no argument of this op"),
        ("norm", {"eps": float("nan")}, "eps is nan"),
        ("norm", {"eps": X}, "eps is a view"),
        ("norm", {"center": 0.5}, "center is 0.5; expected a whole number"),
        ("add_norm", {"residual": X[0], "total": X}, "residual has another shape"),
        ("softmax", {"mask": torch.ones(5, 8)}, "mask has a dimension of 5; expected 4 or 1"),
        ("softmax", {"mask": torch.ones(4, 1)}, "mask has 1 columns"),
        ("rotary", {"cos": TABLE[:2], "sin": TABLE}, "cos has another shape"),
        ("rotary", {"cos": TABLE, "sin": TABLE[:, :3]}, "sin has another shape"),
        ("rotary", {"cos": TABLE, "sin": TABLE[:2], "positions": torch.arange(3)}, "sin has"),
        ("bias_dropout_add", {"residual": X, "p": 0.5}, "seed is missing"),
        ("quantize", {"format": 1, "group_size": 3}, "group_size is 3"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(op, changed, message):
    y = torch.zeros_like(X)
    code, error = call(op, **{"x": X, "y": y, **changed})
    assert (code, error[: len(message)]) == (1, message)
    assert not y.any()


def test_the_defaults_are_pythons():
    x, y = torch.randn(2, 3, 300) / 100
    for op, options, expected in [
        ("norm", {}, dsops.rms_norm(x, None)),
        ("norm", {"center": 1}, dsops.layer_norm(x, None)),
        ("softmax", {}, dsops.softmax(x)),
        ("bias_gelu", {}, dsops.bias_gelu(x, None)),
    ]:
        assert call(op, x=x, y=y, **options) == (0, "")
        assert torch.equal(y, expected)
    q = dsops.quantize(x)
    assert call("dequantize", data=q.data, scale=q.scale, x=y) == (0, "")
    assert torch.equal(y, dsops.dequantize(q))


@settings(derandomize=True, database=None, deadline=None)
@given(sizes=st.lists(st.integers(1, 70), min_size=3, max_size=3), data=st.data())
def test_rows_are_found_at_any_strides_backwards_too(sizes, data):
    strides = [data.draw(st.integers(-40, 40)) for _ in sizes]
    memory, middle = torch.arange(20_000.0), 10_000
    steps = [torch.arange(size) * stride for size, stride in zip(sizes, strides, strict=True)]
    expected = memory[middle + sum(torch.meshgrid(*steps, indexing="ij"))][..., None]
    y = torch.empty_like(expected)
    x = view(y, data=memory[middle:].data_ptr(), strides=(*strides, 1))
    assert call("bias_dropout_add", x=x, residual=torch.zeros_like(y), y=y) == (0, "")
    assert torch.equal(y, expected)
