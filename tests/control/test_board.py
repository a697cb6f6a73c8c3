import re

import pytest

from stoker_cli.board import Board

STATUS = {
    "phase": "Running",
    "reason": "Working",
    "message": "Encoding [/bold] \x1b]0;title\x07clip.mp4",
    "progress": {"done": 30, "total": 120, "rate": "2.5/s", "eta": "36s"},
    "samples": {"written": 29, "reused": 0, "failed": 1},
}


@pytest.mark.parametrize("is_terminal", [False, True])
def test_it_shows_the_figures_and_a_message_stays_text(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    with Board() as board:
        board.show({"kind": "EncodeJob", "metadata": {"name": "clips"}, "status": STATUS})

    shown = capsys.readouterr().out
    assert "30/120, 2.5/s, 36s left, 29 written, 1 failed" in shown
    assert r"[/bold] \x1b]0;title\x07clip.mp4" in shown
    assert ("━" in shown) == is_terminal


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_last_message_is_printed_whole(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("LINES", "5")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    message = " ".join(f"word{number}" for number in range(400))
    job = {"kind": "EncodeJob", "metadata": {"name": "clips"}}
    with Board() as board:
        board.show(job | {"status": STATUS})
        board.show(job | {"status": {"phase": "Succeeded", "message": message}})

    assert re.findall(r"word\d+", capsys.readouterr().out)[-400:] == message.split()
