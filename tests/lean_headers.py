"""Small libraries that look installed, as torch and Python do, and headers made to mislead."""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def install_torch(folder, headers):
    """Returns the include root."""
    write_files(
        folder, {"lib/libc10.so": "", "include/c10/empty.h": "", "include/ATen/empty.h": ""}
    )
    return write_files(folder / "include", headers)


def install_python(folder, header):
    """Returns the include root."""
    write_files(folder, {"lib/python3.12/os.py": "", "include/python3.12/Python.h": header})
    return folder / "include/python3.12"


# A header's text, and an expression that compiles without its last part, to another value.
TRAPS = [
    ("inline int f(long) { return 1; } inline int f(int) { return 2; }", "N::f(0)"),
    (
        "template <class> struct T { static int v() { return 1; } }; struct A {};"
        "template <> struct T<A> { static int v() { return 2; } };",
        "N::T<N::A>::v()",
    ),
    (
        "template <class> struct T { enum { v = 1 }; }; template <class> struct Box {};"
        "template <class X> struct T<Box<X>*> { enum { v = 2 }; };",
        "N::T<N::Box<int>*>::v",
    ),
    (
        "template <class X> int f(X) { return 1; } struct A {}; using B = A; B make() noexcept;"
        "inline B make() noexcept { return {}; } template <> inline int f<A>(A) { return 2; }",
        "N::f(N::make())",
    ),
    (
        "inline int hook(...) { return 1; } template <class X> int f(X x) { return hook(x); }"
        "namespace in { struct A {}; inline int hook(A) { return 2; } }",
        "N::f(N::in::A{})",
    ),
    (
        "struct A { operator int() const { return 1; } };"
        "inline int operator+(const A&, int) { return 2; }",
        "N::A{} + 0",
    ),
    (
        "struct A { A(int) {} }; inline int f(...) { return 1; } inline int f(A) { return 2; }",
        "N::f(0)",
    ),
    (
        "struct A { A(int, int) {} }; struct B { B(long, long) {} };"
        "template <class = void> int f(B) { return 1; } inline int f(A) { return 2; }",
        "N::f({1, 2})",
    ),
    (
        "namespace a { inline int f(long) { return 1; } } namespace b { inline int f(int) "
        "{ return 2; } } namespace c { using namespace a; using b::f; }",
        "N::c::f(0)",
    ),
    (
        "struct B { virtual int v() { return 1; } }; struct D : B { int v() { return 2; } };"
        "inline int f(B&& b) { return b.v(); }",
        "N::f(N::D{})",
    ),
    (
        "inline int f(...) { return 1; } namespace in {"
        "struct F { int operator()(int) const { return 2; } } inline constexpr f{};"
        "inline int g() { return f(0); } }",
        "N::in::g()",
    ),
    ("inline int n = 1; static const int registered = ++n;", "N::n"),
    ("inline int n = 1; struct R { R(int) { ++n; } }; static R r(n);", "N::n"),
    ("inline int n = 1; __attribute__((constructor)) static void start() { ++n; }", "N::n"),
    (
        "inline int n = 1; template <class> struct R { static inline int r = ++n; };"
        "template struct R<int>;",
        "N::n",
    ),
    (
        "template <class X> X f(X); struct A { int v() { return f(2); } };"
        "template <class X> X f(X x) { return x; }",
        "N::A{}.v()",
    ),
    (
        "struct A { friend int f(A&); int v() { return f(*this); } };"
        "inline int f(A&) { return 2; }",
        "N::A{}.v()",
    ),
    (
        "struct B {}; struct D; inline D* get() { return 0; } inline int f(void*) { return 1; }"
        "inline int f(B*) { return 2; } struct D : B {};",
        "N::f(N::get())",
    ),
    (
        "struct A { int x[1] = {2}; int* begin() { return x; } int* end() { return x + 1; } };",
        "[] { for (int x : N::A{}) return x; return 1; }()",
    ),
    (
        "inline namespace v1 { inline int f(int) { return 2; } } inline int f(long) { return 1; }",
        "N::f(0)",
    ),
    (
        "inline int f(int = 2); inline int g() { return f(); } inline int f(int x) { return x; }",
        "N::g()",
    ),
    (
        'inline const char* s = R"x(} namespace { ;")x"; inline char c = \'}\';'
        "inline int f() { return 1'000 / 500; }",
        "N::f()",
    ),
    (
        "\n#pragma pack(push, 1)\nstruct Unused {}; struct A { char c; int x; };"
        "\n#pragma pack(pop)\n",
        "sizeof(N::A) - 3",
    ),
    (
        "struct A; template <class> struct T { enum { v = 1 }; };"
        "template <> struct T<A> { enum { v = 2 }; }; inline int f() { return T<A>::v; }"
        "struct A {};",
        "N::f()",
    ),
    (
        "enum E { e }; namespace ops { inline int operator+(E, int) { return 2; } }"
        "inline int f() { using namespace ops; return e + 1; }",
        "N::f()",
    ),
    (
        "template <class X> int f(X) { return 1; } template <class> concept Any = true;"
        "template <class X> requires Any<X> && requires(X x) { x + 1; } int f(X) { return 2; }",
        "N::f(0)",
    ),
    (
        "template <class X, class = void> struct Has { enum { v = 1 }; }; struct A {};"
        "template <class X> struct Has<X, decltype(probe(X{}))> { enum { v = 2 }; };"
        "void probe(A);",
        "N::Has<N::A>::v",
    ),
    (
        "struct Unused {}; struct Other {}; namespace in { inline int f(Unused) { return 1; }"
        "inline int f(Other) { return 1; } } using in::f; inline int f(int) { return 2; }",
        "N::f(0)",
    ),
    (
        "struct A {}; struct W { W(int) {} }; inline int by_arguments(A, ...) { return 1; }"
        "inline int by_arguments(A, W) { return 2; }",
        "by_arguments(N::A{}, 0)",
    ),
]
