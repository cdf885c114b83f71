"""Turns the id of a model on the Hugging Face Hub into a local path."""

import importlib.util
import os
import re

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def model_path(model: str | os.PathLike[str]) -> str:
    """Fetches only config.json. As in Transformers, a path that exists comes before an id."""
    name = os.fspath(model)
    is_id = isinstance(model, str) and _HUB_ID.fullmatch(name) and not name.endswith(".json")
    if not is_id or os.path.exists(name) or importlib.util.find_spec("huggingface_hub") is None:
        return name
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(name, "config.json"))
    except Exception as error:  # Its errors have no common base, and differ between its releases.
        raise ValueError(
            f"{name} is no local path, and the Hub did not give it: {error}"
        ) from error


def with_local_models(arguments: list[str]) -> list[str]:
    """The command's arguments, with each Hub id after --model replaced."""

    def replace(models: str) -> str:
        return ",".join(map(model_path, models.split(",")))

    replaced = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        flag, equals, models = argument.partition("=")
        if previous == "--model":
            replaced.append(replace(argument))
        elif flag == "--model" and equals:
            replaced.append(f"--model={replace(models)}")
        else:
            replaced.append(argument)
    return replaced
