"""The prompts that `python -m grpojit.tolerance` samples from when it is given none."""

from collections.abc import Iterable

_MATHS = (
    "A train covers 180 km in 2.5 hours, then 120 km in 1.5. Find its mean speed, step by step.",
    "Solve 3x^2 - 14x + 8 = 0 and check both roots.",
    "Prove that the sum of the first n odd numbers is n squared.",
    "A bag holds 5 red and 7 blue marbles. Two are drawn. How likely is one of each? Explain.",
    "Differentiate f(x) = x^3 ln(x), and find where the derivative is zero.",
    "A shop cuts a price of $80 by 15%, then adds 8% tax. Work out what the buyer pays.",
    "Find the greatest common divisor of 1071 and 462 by Euclid's method. Show each step.",
    "A rectangle's perimeter is 46 cm and its area is 120 square cm. Derive its sides.",
)
_CODE = (
    "Write a Python function that merges two sorted lists, and explain its running time.",
    "Write a C function that reverses a singly linked list in place, with comments.",
    "Write a SQL query for the three customers who spent most last year, and explain it.",
    "Implement a least-recently-used cache as a Python class, with an example of its use.",
    "Write a JavaScript function that debounces another, and say when that is useful.",
    "Write a shell script that lists the ten largest files under a directory. Explain each line.",
    "Implement breadth-first search on a grid in Python, with a test.",
    "Write a Rust function that counts the words of a text, and explain how it borrows.",
)
_PROSE = (
    "Tell a story about a lighthouse keeper who finds a letter in the lamp room.",
    "Explain to a curious teenager why the seasons change.",
    "Write a letter to a landlord about a boiler that has failed three times this winter.",
    "Compare living in a large city with living in a village.",
    "Describe in detail how bread is made, from the field to the table.",
    "Write an essay on what the printing press changed in Europe.",
    "Plan a three-day walking holiday for a family with two children.",
    "Explain how a vaccine trains the immune system.",
)
TOPICS = {"maths": _MATHS, "code": _CODE, "prose": _PROSE}


def prompts_on(topics: Iterable[str]) -> list[str]:
    """The topics take turns, so that a short sample has some of each."""
    return [prompt for turn in zip(*(TOPICS[topic] for topic in topics)) for prompt in turn]
