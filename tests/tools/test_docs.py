"""The manual's examples, and its links."""

import re
import subprocess

import pytest
from conftest import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# What the examples leave to their reader.
CPP_FRAME = """#include <grpojit/grpojit.h>
extern grpojit::Runtime runtime;
extern grpojit::LinearGrpoLossArgs args;
extern grpojit::Objective objective;
extern grpojit::Tensor weight, token_ids, mask, advantages, old_logprobs;
extern grpojit::Tensor loss, grad_hidden, grad_weight;
extern void *hidden, *stream, *allocate(size_t);
extern int64_t B, T, H;
grpojit::Status example() {{ {} return {{}}; }}
"""
C_FRAME = """#include <grpojit/grpojit_c.h>
#include <stdio.h>
extern grpojit_runtime* runtime;
extern void *logits, *token_ids, *logprobs, *stream;
extern int64_t B, T, V;
void example(void) {{ {} }}
"""


def examples(language):
    found = [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]
    assert found
    return found


def assert_compiles(source, *command):
    result = subprocess.run(
        [*command, "-fsyntax-only", "-Werror", f"-I{ROOT}/lib/include", "-"],
        input=source,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("code", examples("cpp"))
def test_the_cpp_examples_compile(code):
    assert_compiles(CPP_FRAME.format("\n" + code), "c++", "-std=c++20", "-xc++")


@pytest.mark.parametrize("code", examples("c"))
def test_the_c_examples_compile(code):
    assert_compiles(C_FRAME.format("\n" + code), "cc", "-std=c11", "-xc")


@pytest.mark.parametrize("code", examples("python"))
def test_the_python_examples_give_gradients_or_check_themselves(code):
    names = {}
    exec(code, names)
    assert "\nassert " in code or names["weight"].grad.norm() > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
