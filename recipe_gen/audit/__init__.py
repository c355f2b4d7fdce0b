"""Judges a built package without loading it.

`pipeline` runs these stages:

    binaries/      package -> facts
    expectations   flags, manifest or the package's own metadata -> what it is held to
    rules/         facts and expectations -> findings
    report         findings -> the record that is also the JSON
    printing       that record -> text or HTML
"""
