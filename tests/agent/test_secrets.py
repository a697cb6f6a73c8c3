import html
import json
import os
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from stoker_agent import secrets
from stoker_agent.secrets import redact

ESCAPES = [
    lambda text: text,
    lambda text: repr(text)[1:-1],
    lambda text: ascii(text)[1:-1],
    lambda text: repr(text.encode())[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("/", "\\/"),
    quote,
    quote_plus,
    lambda text: URL.build(query={"q": text}).raw_query_string[2:],
]


def forget():
    secrets._secrets.cache_clear()


@pytest.fixture(autouse=True)
def fresh_secrets():
    forget()
    yield
    forget()


@given(st.text("ab1 \\'\"/+=&%@:\t\x01é猫🐈", min_size=4), st.sampled_from(ESCAPES), st.data())
def test_a_value_is_masked_however_it_is_escaped(middle, escape, data):
    value = f"x{middle}y"
    again = data.draw(st.sampled_from([*ESCAPES[:6], html.escape]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", value)
        forget()
        assert redact(f"<{again(escape(value))}>") == "<[secret]>"


def test_an_address_inside_an_address_is_masked(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "wJal/K7 MD+EN=")
    assert redact(quote(quote_plus("wJal/K7 MD+EN="))) == "[secret]"


@pytest.mark.parametrize(
    "content",
    [
        "open/sesame\n",
        "[default]\naws_secret_access_key = open/sesame\nregion = us-east-1\n",
        '{"type": "us-east-1", "private_key": "-----BEGIN\\nopen\\/sesame\\n"}',
        "machine us-east-1 login me password open/sesame",
        "postgres://me:open%2Fsesame@us-east-1/runs",
    ],
)
@pytest.mark.parametrize("mounted", ["", "nested/file"])
def test_the_key_in_a_mounted_file_is_masked(tmp_path, monkeypatch, content, mounted):
    (tmp_path / "nested").mkdir()
    (tmp_path / "nested/file").write_text(content)
    monkeypatch.setenv("STOKER_SECRET_PATHS", f"{tmp_path / 'absent'}:{tmp_path / mounted}")

    assert redact("us-east-1 refused open/sesame") == "us-east-1 refused [secret]"


def test_a_renewed_file_is_masked_and_so_is_its_old_value(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_SECRET_PATHS", str(tmp_path))
    (tmp_path / "token").write_text("first-value")
    os.utime(tmp_path, (0, 0))
    assert redact("first-value second-value") == "[secret] second-value"

    (tmp_path / "new").write_text("second-value")
    (tmp_path / "new").replace(tmp_path / "token")
    assert redact("first-value second-value") == "[secret] [secret]"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_SECRET_ACCESS_KEY", "open/sesame"),
        ("AZURE_STORAGE_ACCOUNT_KEY", "open/sesame"),
        ("AZURE_STORAGE_ACCESS_KEY", "open/sesame"),
        ("AZURE_STORAGE_SAS_KEY", "sv=2022-11-02&sig=open%2Fsesame&sp=rl"),
        ("GOOGLE_SERVICE_ACCOUNT_KEY", '{"private_key": "-----BEGIN\\nopen/sesame\\n"}'),
    ],
)
def test_the_keys_of_each_cloud_are_masked(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redact("refused open/sesame, open%2Fsesame") == "refused [secret], [secret]"
