"""What the shared suite does not ask of Z-Image."""

import pytest

from stoker_api.protocol import BadInput
from support.encoding import encode
from support.families.case import qwen_tokenizer


def test_a_tokenizer_without_a_chat_template_is_refused(studies, tmp_path):
    study = studies("z-image")
    qwen_tokenizer().save_pretrained(tmp_path / "plain")
    model = {"path": str(study.model), "tokenizer": str(tmp_path / "plain")}
    with pytest.raises(BadInput, match=r"chat template.*model\.tokenizer"):
        encode(study.encode_spec(tmp_path / "dataset", model=model))
