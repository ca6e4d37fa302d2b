"""A day's jobs in Chromium, where three replicas on MinIO share the writers and one of them serves the page."""

import pytest

from support.crowd import follow_one_life
from support.haproxy import Haproxy
from support.minio import free_port
from support.sweep import find_the_best_of_a_sweep
from support.videos import play_a_video


@pytest.mark.timeout(400)
def test_a_sweep_a_video_and_a_life(minio, serve, require_program, tmp_path, page, expect):
    require_program("haproxy")
    flags = ("--store", minio.bucket(), "--advertise", "127.0.0.1")
    replicas = [serve("--journal", tmp_path / name, *flags, port=free_port()) for name in "abc"]
    with Haproxy(tmp_path, [replica.port for replica in replicas]) as proxy:
        for job in (find_the_best_of_a_sweep, play_a_video, follow_one_life):
            job(page, expect, proxy.url, replicas[0].http_url)
