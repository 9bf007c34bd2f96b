"""The environment variables of a process that kopt starts."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

_LLM_KEYS = ("KOPT_API_KEY", "OPENAI_API_KEY")
# Whole words or word endings, so that TOKENIZERS_PARALLELISM, MAX_TOKENS and TORCH_COMPILE_CACHE_KEY_TAG stay.
_CREDENTIAL_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|SECRET|PRIVATE)KEY"
    r"|(?<![A-Z])((?<!CACHE_)KEYS?|PASS|AUTH|CREDS|PAT))(?![A-Z])",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/@:\s]*:[^/@\s]+@")


def child_environment(extra: Mapping[str, str], keep_credentials: bool) -> dict[str, str]:
    """This process's variables and then `extra`, but never an LLM key."""
    env = {
        name: value
        for name, value in os.environ.items()
        if keep_credentials or not (_CREDENTIAL_NAME.search(name) or _URL_WITH_PASSWORD.search(value))
    }
    # kopt's own folder comes last, in case it was found through a working folder that has since changed.
    folders = [*sys.path, str(Path(__file__).parents[2])]
    env["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in folders)
    return {name: value for name, value in (env | dict(extra)).items() if name not in _LLM_KEYS}


def only_gpu(index: int) -> dict[str, str]:
    """Shows a child one of this process's GPUs alone, as its GPU 0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": str(index) if visible is None else visible.split(",")[index].strip()}
