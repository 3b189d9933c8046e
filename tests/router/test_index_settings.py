"""The URL and the password files of a shared index."""

import json
import os

import pytest

from kvrouterd.errors import SettingsError
from kvrouterd.router.redis_directory import RedisDirectory
from kvrouterd.router.redis_server import Server
from kvrouterd.serving.settings.index_url import parse_index_url
from kvrouterd.serving.settings.password_file import PasswordFile
from kvrouterd.serving.settings.schema import RouterSettings
from kvrouterd.serving.settings.sources import load
from tests.support import command


@pytest.mark.parametrize(
    ("text", "password", "shown"),
    [
        ("redis://db", "", "redis://db:6379"),
        ("redis://:p%2Fw@[::1]:1/2", "p/w", "redis://***@[::1]:1/2"),
        ("redis://me:p@w:,x@a:1,b", "p@w:,x", "redis://***@a:1,b:6379"),
        ("redis://db?password=p@w&db=3", "p@w", "redis://***@db:6379/3"),
        ("redis://db?pass%77ord=pw", "pw", "redis://***@db:6379"),
        (
            "rediss://db?ssl_password=pw&ssl_keyfile=/k",
            "",
            "rediss://db:6379?ssl_password=***&ssl_keyfile=/k",
        ),
        ("rediss+sentinel://:pw@a,b:2/main/4", "pw", "rediss+sentinel://***@a:26379,b:2/main/4"),
    ],
)
def test_a_url_is_shown_without_its_password(text, password, shown):
    url = parse_index_url(text)
    assert (url.password, str(url), repr(url)) == (password, shown, shown)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("http://:hunter2@db", "starts with redis://"),
        ("redis://:hunter2/x@db", "percent-encode"),
        ("redis://:hunter2#x@db", "percent-encode"),
        ("redis://:hunter2?x@db", "percent-encode"),
        ("redis://:12?hunter2@db", "percent-encode"),
        ("redis://db?password=x&hunter2", "percent-encode"),
        ("redis://me:hunter2", "HOST:PORT"),
        ("redis://:hunter2@db:70000", "port from 1 to 65535"),
        ("redis://:hunter2@db/main", "database must be a number"),
        ("redis+sentinel://:hunter2@db", "primary's name"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(text, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        parse_index_url(text)
    assert "hunter2" not in str(refusal.value)


def test_an_unknown_option_is_refused_at_the_start():
    with pytest.raises(SettingsError, match=r"redis-py refuses.*colour"):
        Server(parse_index_url("redis://127.0.0.1:1?colour=red"))


def test_the_index_id_follows_the_servers_and_not_the_login():
    def ids(*urls):
        return {RedisDirectory(Server(parse_index_url(url)), 1).index_id for url in urls}

    assert len(ids("redis://a", "redis://:x@A:6379/0", "redis://me:y@a", "rediss://a?password=z")) == 1
    assert len(ids("redis+sentinel://a,b/main", "redis+sentinel://:x@b,a/main")) == 1
    assert (
        len(ids("redis://a", "redis://b", "redis://a/1", "redis+sentinel://a/x", "redis+sentinel://a/y")) == 5
    )


@pytest.mark.parametrize(
    ("content", "password"),
    [
        (b"pw", "pw"),
        (b"\n  p w \r\n\r\n", "p w"),
        (b"# The index\npw\n", "pw"),
        (b"#pw\n", "#pw"),
        ("pä%2F\r\n".encode("utf-8-sig"), "pä%2F"),
        ("pä\r\n".encode("utf-16"), "pä"),
    ],
)
def test_a_password_file_as_people_save_it(tmp_path, content, password):
    (tmp_path / "password").write_bytes(content)
    assert PasswordFile(tmp_path / "password").current() == password


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (os.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_text("\n"), "one line with the password, and has 0"),
        (lambda path: path.write_text("hunter2\nhunter2\n"), "one line with the password, and has 2"),
        (lambda path: path.write_bytes(b"hunter2\xe4"), "not text in UTF-8 or UTF-16$"),
        (lambda path: path.write_text("hunter2" * 9999), "larger than"),
    ],
)
def test_a_bad_password_file_is_refused_with_the_cause(tmp_path, make, cause):
    make(tmp_path / "password")
    flags = {"index_url": ["redis://db"], "index_password_file": [str(tmp_path / "password")]}
    with pytest.raises(SettingsError, match=cause) as refusal:
        load(RouterSettings, "router", flags, None)
    assert "hunter2" not in str(refusal.value)


def test_the_last_password_stays_while_the_file_is_being_replaced(tmp_path, caplog):
    (path := tmp_path / "password").write_text("old")
    file = PasswordFile(path)
    path.write_text("")
    assert (file.current(), file.current()) == ("old", "old")
    assert caplog.text.count("keeping the earlier password") == 1
    path.write_text("new")
    assert file.current() == "new"


@pytest.mark.parametrize(
    ("url", "field", "cause"),
    [
        ("memory", "index_password_file", "needs --index"),
        ("redis://:pw@db", "index_password_file", "give only one"),
        ("redis://db", "sentinel_password_file", r"needs --index with a redis\+sentinel"),
    ],
)
def test_a_password_file_that_would_not_be_used_is_refused(url, field, cause):
    with pytest.raises(SettingsError, match=cause):
        load(RouterSettings, "router", {"index_url": [url], field: ["password"]}, None)


def test_config_check_shows_only_the_files_name(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrouterd.cli.daemons.start_logging", lambda *_: None)
    (path := tmp_path / "password").write_text("hunter2")
    done = command("config", "check", "router", "--json", "--index=redis://db", "--index-password-file", path)
    assert json.loads(done.stdout)["index-password-file"]["value"] == str(path)
    assert "hunter2" not in done.output
