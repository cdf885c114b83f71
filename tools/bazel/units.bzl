"""Compiles the sources of each directory as one unit, since most of a build goes on headers."""

load("@rules_cc//cc:defs.bzl", "cc_library")

def units(name, sources, by_directory = True):
    """Declares the units `:name`, for `srcs`, and what they include, `:name_sources`, for `deps`."""
    groups = {}
    for source in sources:
        directory = source.rpartition("/")[0].replace("/", "_") if by_directory else "all"
        groups.setdefault(directory, []).append(source)
    for directory, files in groups.items():
        native.genrule(
            name = "{}_{}".format(name, directory),
            outs = ["{}_{}.cc".format(name, directory)],
            cmd = "printf '#include \"%s\"\\n' {} >$@".format(" ".join(files)),
        )
    native.filegroup(name = name, srcs = ["{}_{}.cc".format(name, each) for each in groups])
    cc_library(name = name + "_sources", textual_hdrs = sources)
