"""The C++ scanner behind lean headers: text in, and declarations, uses or lean text out.

No compiler runs here. test_lean.py checks that the lean text compiles to the same program.
"""

import re

import pytest

from recipe_gen.runtime.fast.lean import declarations, kinds, scanner, syntax, trim, usage
from recipe_gen.runtime.fast.lean.header_cache import HeaderCache
from recipe_gen.runtime.fast.origins import PROJECT, PYTHON, SYSTEM, TORCH
from support import ROOT

ORIGINS = {"main.cpp": PROJECT, "torch.h": TORCH, "Python.h": PYTHON, "vector": SYSTEM}
KERNEL = "__attribute__((global))"


def included(name, text, includer="main.cpp"):
    """A header's text between the line markers that the preprocessor gives it."""
    return f'# 1 "{name}" 1\n{text}\n# 2 "{includer}" 2\n'


def preprocessed(header, source, python=""):
    headers = included("torch.h", header) + included("Python.h", python)
    return f'# 1 "main.cpp"\n{headers}{source}\n'


def piece_texts(text, is_kept_whole=False):
    return [text[piece.start : piece.end] for piece in scanner.scan(text, is_kept_whole)]


@pytest.fixture
def cache(tmp_path):
    with HeaderCache(tmp_path) as cache:
        yield cache


@pytest.fixture
def lean(cache):
    def call(header, source, python="", is_device=False, keep=()):
        return trim.trim(preprocessed(header, source, python), ORIGINS, cache, is_device, keep)

    return call


def test_masking_hides_brackets_in_literals_and_keeps_every_position():
    text = """f("}", '{', R"x(")x", 1'000);\n# 3 "a;b.h"\ng();"""
    code = syntax.mask(text)
    assert len(code) == len(text)
    assert code.split() == ["f(", '"",', ",", "R", '"",', "1'000);", "g();"]


def test_a_head_is_flattened_to_its_outline():
    head = "template <class T> [[nodiscard]] Box<Box<T>> make(T x = T{})"
    assert syntax.flatten(syntax.clean_head(head)).split() == ["template", "@", "Box@", "make()"]


@pytest.mark.parametrize(
    "pieces",
    [
        ["namespace a::b {", "int x;", "}", 'extern "C" {', "void f();", "}"],
        ["struct A { int f() { return 1; } } a;", "int g() { return 2; }", "int x[] = {1, 2};"],
        ["A::A() : x{1}, y(2) {}", "auto f = [] { return 1; };"],
        ["void f() try { g(); } catch (...) {}", "int x;"],
        ["template <class T> requires requires(T x) { x + 1; } void f(T) {}", "int x;"],
        ['const char* s = "};";', "char c = '}';"],
    ],
)
def test_a_text_is_cut_where_each_declaration_ends(pieces):
    assert piece_texts(" ".join(pieces)) == pieces


@pytest.mark.parametrize("text", ["struct A { int x;", "int f(int x", "int x", "enum E { a }"])
def test_a_text_that_ends_within_a_declaration_has_no_pieces(text):
    assert scanner.scan(text, is_kept_whole=False) is None


def test_a_pragma_about_the_next_declaration_goes_with_it():
    text = "\n#pragma pack(1)\n#pragma nv_exec_check_disable\nvoid f();"
    assert piece_texts(text) == ["#pragma pack(1)", "#pragma nv_exec_check_disable\nvoid f();"]
    assert piece_texts(text, is_kept_whole=True) == text.strip().split("\n")


@pytest.mark.parametrize(
    ("text", "kind", "names", "types"),
    [
        ("struct A final : B<int> { int x; };", kinds.CLASS, "A", ""),
        ("enum E { a, b = 2 };", kinds.CLASS, "E a b", ""),
        ("enum class E : int { a };", kinds.CLASS, "E", ""),
        ("template <class T> class A;", kinds.FORWARD, "A", ""),
        ("using A = const c10::B<int>&;", kinds.ALIAS, "A", "c10::B"),
        ("typedef struct B A;", kinds.ALIAS, "A", "B"),
        ("typedef int (*F)(int);", kinds.INERT, "F", ""),
        ("using a::f;", kinds.INERT, "f", ""),
        ("namespace c = a::b;", kinds.USING_NAMESPACE, "c a b", ""),
        ("A f(const B& b, C* c);", kinds.PROTOTYPE, "f", "B"),
        ("template <class T> void f(T t, B b) {}", kinds.FUNCTION, "f", "B"),
        ("inline bool operator<(A a, B b) { return 1; }", kinds.FUNCTION, "operator", "A B"),
        ("template <> struct T<A> {};", kinds.SPECIALIZATION, "T", "A"),
        ("template <class T> Box(T) -> Box<T>;", kinds.SPECIALIZATION, "Box", ""),
        ("constexpr int a = 1, b = 2;", kinds.INERT, "a b", ""),
        ("extern int a;", kinds.INERT, "a", ""),
        ("static int a = f();", kinds.VARIABLE, "a", ""),
        ("static Registrar entry(name);", kinds.VARIABLE, "entry", ""),
        ('Registrar entry("name");', kinds.ALWAYS, "entry", ""),
        ("int exported() { return 1; }", kinds.ALWAYS, "exported", ""),
        ("struct A {} a;", kinds.ALWAYS, "A", ""),
        ("template struct T<int>;", kinds.ALWAYS, "", ""),
        ("__attribute__((constructor)) static void f() {}", kinds.ALWAYS, "f", ""),
        ("__attribute__((device)) const int table[2] = {};", kinds.ALWAYS, "table", ""),
    ],
)
def test_what_a_declaration_declares(text, kind, names, types):
    ((_, _, meaning),) = scanner.scan(text, is_kept_whole=False)
    assert (meaning.kind, " ".join(meaning.names), " ".join(meaning.types)) == (kind, names, types)


def test_a_declaration_knows_its_namespace_and_its_class(cache):
    header = """namespace a { inline namespace v1 { struct A; } namespace b { void f(); } }
        inline void a::b::f() {}
        inline void a::A::g() {}"""
    read = declarations.read(preprocessed(header, ""), ORIGINS, cache)
    assert [(d.kind, d.full_name) for d in read if d.kind not in kinds.STRUCTURE] == [
        (kinds.FORWARD, "::a::A"),
        (kinds.PROTOTYPE, "::a::b::f"),
        (kinds.FUNCTION, "::a::b::f"),
        (kinds.MEMBER, "::a::A"),
    ]


def test_who_includes_a_system_header_decides_whether_it_is_trimmed(cache):
    text = '# 1 "main.cpp"\n' + included("vector", "int by_project;")
    text += included("torch.h", included("vector", "int by_torch;", includer="torch.h"))
    text += included("torch.h", f"{KERNEL} void kernel();\nint after_kernel;")
    origins = {d.names[0]: d.origin for d in declarations.read(text, ORIGINS, cache)}
    assert origins == {
        "by_project": SYSTEM,
        "by_torch": TORCH,
        "kernel": SYSTEM,
        "after_kernel": SYSTEM,
    }


def test_a_declaration_that_includes_a_header_is_read_whole(cache):
    text = '# 1 "main.cpp"\nenum E {\n' + included("torch.h", "a, b") + "};\n"
    (enum,) = declarations.read(text, ORIGINS, cache)
    assert (enum.names, enum.origin) == (("E", "a", "b"), PROJECT)


def test_uses_tell_lookups_from_members_and_calls():
    uses = usage.find_usage("int x = a::b(c.member) + d(e) + f({1});", separate_bodies=False).uses
    assert set(uses.mentions.split()) == {"int", "x", "a::b", "c", "d", "e", "f"}
    assert set(uses.calls.split()) == {"d", "f", usage.WITH_BRACES + "f"}
    assert "member" in uses.words.split()


def test_each_body_that_can_be_left_out_has_its_own_uses():
    code = """struct A {
        A() : x(1) { in_constructor(); }
        int plain() { return in_plain(); }
        virtual int overridable() { return in_virtual(); }
        constexpr int constant() { return in_constexpr(); }
    };"""
    uses, bodies = usage.find_usage(code, separate_bodies=True)
    assert {body.name: code[body.start : body.end] for body in bodies} == {
        "": "{ in_constructor(); }",
        "plain": "{ return in_plain(); }",
        "overridable": "{ return in_virtual(); }",
    }
    assert {"overridable", "in_constexpr"} <= set(uses.words.split())
    assert not {"plain", "in_plain", "in_virtual"} & set(uses.words.split())


# A source, what stays of torch's header for it, and what goes.
REACHABILITY = {
    "by name, and on through what that names": (
        "int x = outer();",
        ["inline int inner() { return 1; }", "inline int outer() { return inner(); }"],
        ["inline int other() { return 2; }"],
    ),
    "only in a namespace that is in sight": (
        "int x = a::f();",
        ["namespace a { int f(); }"],
        ["namespace b { long f(); }"],
    ),
    "through a using-directive": (
        "using namespace a; int x = f();",
        ["namespace a { int f(); }"],
        ["namespace b { long f(); }"],
    ),
    "every overload that an argument could reach": (
        "int x = f(0);",
        ["struct From { From(int); };", "int f(From);", "int f(long);"],
        ["struct Not { explicit Not(int); };", "int f(Not);"],
    ),
    "an operator for a class that stays": (
        "A a;",
        ["struct A {};", "A operator+(A, A);"],
        ["struct B {};", "B operator+(B, B);"],
    ),
    "a specialization for a class that stays": (
        "A a; T<int> t;",
        ["template <class> struct T {};", "struct A {};", "template <> struct T<A> {};"],
        ["struct B {};", "template <> struct T<B> {};"],
    ),
    "a function that its arguments find": (
        "int x = f(a::A{});",
        ["namespace a { struct A {}; }", "namespace a { int f(A); }"],
        ["namespace b { long f(int); }"],
    ),
    "the definition of what is declared": (
        "",
        ["int f();", "static int x = f();", "inline int f() { return 1; }"],
        ["int g();", "inline int g() { return 2; }"],
    ),
    "a member outside its class": (
        "int x = A{}.f();",
        ["struct A { int f(); };", "inline int A::f() { return 1; }"],
        ["struct B { int f(); };", "inline int B::f() { return 2; }"],
    ),
}


def without_namespace(text):
    return re.sub(r"^namespace \w+ \{ (.*) \}$", r"\1", text)


@pytest.mark.parametrize("case", REACHABILITY)
def test_what_stays_and_what_goes(lean, case):
    source, staying, going = REACHABILITY[case]
    text = lean("\n".join(staying + going), source).text
    assert [line for line in staying + going if without_namespace(line) in text] == staying


def test_an_unused_body_becomes_an_assembler_error_and_later_lines_keep_their_numbers(lean):
    header = "int only_in_body();\nstruct A {\n  int f() {\n    return only_in_body();\n  }\n};"
    text = lean(header, "A a;").text
    assert "only_in_body" not in text
    stubbed = text.partition('# 2 "torch.h" 3\n')[2].partition("\n};")[0].split("\n")
    assert len(stubbed) == 4
    assert r""".error \"left out 'f'\"""" in stubbed[1]


def test_a_name_that_the_compiler_missed_is_kept_on_request(lean):
    header = "struct Missed {};\nstruct A { int f() { return 7; } };"
    assert "Missed" not in lean(header, "A a;").text
    assert (
        header.replace("\n", '\n# 2 "torch.h" 3\n')
        in lean(header, "A a;", keep={"Missed", "f"}).text
    )


def test_a_device_pass_names_the_gpu_variables_that_the_host_pass_must_keep(lean):
    device = lean("namespace at { __attribute__((device)) const int n = 1; }", "", is_device=True)
    assert device.gpu_variables == ["::at::n"]
    on_host = "namespace at { constexpr int n = 1; }"
    assert "int n" not in lean(on_host, "").text
    assert "int n" in lean(on_host, "", keep=device.gpu_variables).text


@pytest.mark.parametrize(
    ("binding", "is_skipped"),
    [
        ("PyObject* bound() { launch(); return 0; }", True),
        ("PyObject* bound() { kernel<<<1, 1>>>(); return 0; }", False),
        ("PyObject* bound() { return (PyObject*)kernel; }", False),
        ("struct bound { PyObject* object; };", False),
    ],
)
def test_a_device_pass_skips_only_bindings_that_cannot_matter_to_it(lean, binding, is_skipped):
    source = f"{KERNEL} void kernel() {{}}\nvoid launch() {{ kernel<<<1, 1>>>(); }}\n{binding}"
    device = lean("", source, python="struct PyObject {};", is_device=True)
    assert device.lacks_bindings == is_skipped
    assert ("PyObject" not in device.text) == is_skipped
    assert binding in lean("", source, python="struct PyObject {};").text


def test_the_header_cache_gives_the_same_text_from_its_file(tmp_path):
    header = "\n".join(f"struct S{n} {{ int f() {{ return {n}; }} }};" for n in range(100))
    text = preprocessed(header, " ".join(f"S{n} s{n};" for n in range(60)))
    results = []
    for _ in range(2):
        with HeaderCache(tmp_path) as cache:
            results.append(trim.trim(text, ORIGINS, cache, is_device=False))
        assert len(list(tmp_path.glob("headers-*"))) == 1
    assert results[0] == results[1]


def test_the_manuals_example_is_what_the_code_gives(cache):
    page = (ROOT / "docs/explanation/lean-headers.md").read_text(encoding="utf-8")
    before, after = re.findall(r"```cpp\n(.*?)```", page, re.DOTALL)
    assert trim.trim(before, ORIGINS, cache, is_device=False).text == after


def test_a_class_with_a_namespaces_name_hides_no_overload(lean):
    header = """
        namespace std { template <class> class function; }
        namespace at::_ops { struct std {}; }
        namespace at { void launch(std::function<void()>); void launch(std::function<void()>); }
    """
    assert "void launch" in lean(header, "auto start = at::launch;").text


@pytest.mark.parametrize(
    ("rival", "caller", "stays"),
    [
        ("int pick(const One& one);", "int f()", False),
        ("int pick(...);", "int f()", True),
        ("template <class T = int> int pick(Other other);", "int f()", True),
        ("int pick(const One& one);", "template <class T> int f()", True),
        ("int pick(const One& one);", "auto f = [](auto x) -> decltype(pick(x))", True),
    ],
)
def test_an_overload_by_conversion_stays_unless_its_loss_is_an_error(lean, rival, caller, stays):
    header = f"""
        namespace at {{ struct One {{}}; struct List {{ List(One one); }}; struct Other; }}
        namespace at {{ {rival} int pick(const List& list); }}
    """
    source = caller + " { return pick(at::One()); };"
    assert ("int pick(const List" in lean(header, source).text) == stays
