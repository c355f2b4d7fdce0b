"""The kinds of thing that stand at namespace scope. They are strings, which marshal can store."""

OPEN = "{"  # of a namespace or of extern "C". Its names are the namespaces that it opens.
CLOSE = "}"
PRAGMA = "#"
# `using namespace a::b;` has the names ("", "a", "b"), and `namespace c = a::b;` ("c", "a", "b").
USING_NAMESPACE = "using namespace"
STRUCTURE = (OPEN, CLOSE, PRAGMA, USING_NAMESPACE)  # which declare no type, function or variable

CLASS = "class"  # the definition of a class, union or enum. An unscoped enum names its values too.
FORWARD = "forward"  # the declaration of one
ALIAS = "alias"
FUNCTION = "function"  # with a body
PROTOTYPE = "prototype"
FUNCTIONS = (FUNCTION, PROTOTYPE)
SPECIALIZATION = "specialization"  # or a deduction guide, of the template that it names
MEMBER = "member"  # defined outside the class that it names
VARIABLE = "variable"  # whose definition may run code or export a symbol
INERT = "inert"  # anything else that has no effect unless it is named, such as a constant
ALWAYS = "always"  # it has an effect of its own, or was not understood, and is never left out
