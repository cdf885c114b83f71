"""Compiles many sources as one unit, since most of a build goes on headers."""

load("@rules_cc//cc:defs.bzl", "cc_library")

def units(name, sources):
    """Declares the unit `:name`, for `srcs`, and what it includes, `:name_sources`, for `deps`."""
    native.genrule(
        name = name,
        outs = [name + ".cc"],
        cmd = "printf '#include \"%s\"\\n' {} >$@".format(" ".join(sources)),
    )
    cc_library(name = name + "_sources", textual_hdrs = sources)
