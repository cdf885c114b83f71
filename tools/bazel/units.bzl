"""Compiles the sources of each directory as one unit, since most of a build goes on headers."""

load("@rules_cc//cc:defs.bzl", "cc_library")

def units(name, sources):
    """Declares the units `:name`, for `srcs`, and what they include, `:name_sources`, for `deps`."""
    by_directory = {}
    for source in sources:
        by_directory.setdefault(source.rpartition("/")[0].replace("/", "_"), []).append(source)
    for directory, files in by_directory.items():
        native.genrule(
            name = "{}_{}".format(name, directory),
            outs = ["{}_{}.cc".format(name, directory)],
            cmd = "printf '#include \"%s\"\\n' {} >$@".format(" ".join(files)),
        )
    native.filegroup(name = name, srcs = ["{}_{}.cc".format(name, each) for each in by_directory])
    cc_library(name = name + "_sources", textual_hdrs = sources)
