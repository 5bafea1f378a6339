"""Nothing is sent to the Hub or a tracker. The server here is a mock on the loopback."""

import asyncio
import http.client
import sys
import types
import urllib.error
import urllib.request

import pytest
from harness import sandboxed


def with_urllib(method, url):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, b"", method=method)).status
    except urllib.error.HTTPError as error:
        return error.code


def with_http_client(method, url):
    connection = http.client.HTTPConnection(url.split("/")[2])
    connection.request(method, "/log", body=b"")
    return connection.getresponse().status


def with_library(name):
    def send(method, url):
        response = pytest.importorskip(name).request(method, url)
        return getattr(response, "status_code", None) or response.status

    return send


def with_async_httpx(method, url):
    client = pytest.importorskip("httpx2").AsyncClient()
    return asyncio.run(client.request(method, url)).status_code


@pytest.mark.smoke
@pytest.mark.parametrize(
    "send",
    [
        with_urllib,
        with_http_client,
        with_async_httpx,
        *map(with_library, ("requests", "urllib3", "httpx", "httpx2")),
    ],
)
def test_only_reads_leave_unless_the_host_is_reachable(send, hub, tmp_path):
    url, host = f"{hub[0]}/log", hub[0].removeprefix("http://")
    with sandboxed(tmp_path) as sandbox:
        assert [send(method, url) for method in ("POST", "PUT", "DELETE", "GET")] == [200] * 3 + [
            404
        ]
    assert hub[1] == ["GET /log"]
    assert f"a POST to {host} is not sent" in sandbox.substitutions
    with sandboxed(tmp_path, reachable=[host]):
        assert send("POST", url) == 404


def test_every_method_of_the_hubs_client_that_is_not_a_read_is_left_out(hub, tmp_path):
    from huggingface_hub import HfApi

    api = HfApi(hub[0], token="hf_none")
    names = ["create_bucket", "delete_bucket", "duplicate_repo", "create_collection"]
    names += ["restart_space", "add_space_secret", "run_job", "create_discussion", "upload_folder"]
    with sandboxed(tmp_path):
        for name in filter(lambda name: hasattr(api, name), names):
            getattr(api, name)("me/thing")
        assert hub[1] == []
        assert not api.repo_exists("me/thing")
    assert hub[1] == ["GET /api/models/me/thing"]


def test_a_spawned_child_pushes_nothing(project, hub):
    built = project.ending(
        """
        import multiprocessing, os, urllib.request, huggingface_hub
        def push():
            huggingface_hub.create_repo("me/model")
            urllib.request.urlopen(os.environ["HF_ENDPOINT"], b"data")
        if __name__ != "__main__":
            push()
            os._exit(7)
        child = multiprocessing.get_context("spawn").Process(target=push)
        child.start()
        child.join()
        assert child.exitcode == 7
        """,
        settings=f"env.HF_ENDPOINT = '{hub[0]}'",
    )
    assert "went on" in built["message"], built["message"]
    assert hub[1] == []


def test_a_tracker_may_not_even_read_but_a_program_under_its_decorator_may(hub, tmp_path):
    tracker = types.ModuleType("comet_ml.api")
    source = "def fetch(send, url): return send(url)"
    exec(compile(source, "/lib/site-packages/comet_ml/api.py", "exec"), vars(tracker))
    with sandboxed(tmp_path):
        with pytest.raises(OSError, match="allows no connection by comet_ml"):
            tracker.fetch(urllib.request.urlopen, hub[0])
        assert hub[1] == []
        assert tracker.fetch(lambda url: with_urllib("GET", url), hub[0]) == 404


def test_an_address_in_a_trackers_arguments_is_overridden(tmp_path, monkeypatch):
    trackio = types.ModuleType("trackio")
    trackio.init = lambda project, space_id=None, server_url=None: (project, space_id, server_url)
    monkeypatch.setitem(sys.modules, "trackio", trackio)
    with sandboxed(tmp_path):
        assert trackio.init("run", "me/space", server_url="http://host") == ("run", None, None)


def test_a_program_that_needs_the_answer_is_told_what_to_set(project, hub):
    source = f"""
        import json, urllib.request
        answer = json.load(urllib.request.urlopen("{hub[0]}/judge", b"text"))
        score = answer["score"]
        """
    built = project.ending(source)
    setting = f"reachable = ['{hub[0].removeprefix('http://')}']"
    assert (built["outcome"], setting in built["message"], hub[1]) == ("errored", True, [])
    assert "HTTP Error 404" in project.ending(source, settings=setting)["message"]
