import subprocess
import sys

import pytest

from oracle_cases import MODELS

CODE = """
import sys
from infer.defaults import Defaults
from infer_ray.models import _tokenizer_of
from infer_ray.spec import ReplicaSpec

settings = {"chat_template": "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}"}
spec = ReplicaSpec(sys.argv[1], "cpu", None, settings, stages=1, cpus=1, gpus=0, defaults=Defaults("Be brief."))
print(_tokenizer_of(spec).render_chat([{"role": "user", "content": "Hi"}]))
"""


@pytest.mark.thorough
def test_the_server_lays_out_a_chat_as_its_replicas_do():
    output = subprocess.check_output([sys.executable, "-c", CODE, MODELS / "qwen3/hf"], text=True)
    assert output == "[system: Be brief.][user: Hi]\n"
