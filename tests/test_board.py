"""The dashboard, through a real TensorBoard server."""

import json
import signal
import urllib.parse
import urllib.request

import psutil
import pytest
from helpers import TINY, customers, start, stop_at, train, wait_for

import trainkit


@pytest.mark.draws
def test_the_dashboard_shows_runs_and_a_sweep(cli):
    # The first process logs past its last checkpoint, as one that is killed does.
    stop_at(20, train, "epochs=2", "out=outputs/lenet")
    checkpoint = (last := trainkit.load("outputs/lenet").path / "checkpoints/last.ckpt").read_bytes()
    stop_at(40, trainkit.resume, "outputs/lenet")
    last.write_bytes(checkpoint)
    run = trainkit.resume("outputs/lenet", quiet=True)
    customers().rename(columns={"spend": "<b>$x_$</b>"}).to_csv("a.csv", index=False)
    train("data=table", "data.path=a.csv", "data.target=<b>$x_$</b>", "epochs=2", "out=outputs/table")
    trainkit.sweep(*TINY, "optim.lr=0.1,0.01", "sweep.workers=1", "out=outputs/sweep", quiet=True)

    server = start("board", "--port", "0")
    url = server.stdout.readline().strip()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path, body=None, **query):
        data = body and json.dumps(body).encode()
        address = f"{url}data/plugin/{path}?{urllib.parse.urlencode(query)}"
        with opener.open(urllib.request.Request(address, data, {"Content-Type": "application/json"})) as response:
            return response.read() if path == "graphs/graph" else json.load(response)

    try:
        assert [c.laddr.ip for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"] == [
            "127.0.0.1"
        ]
        wait_for(
            lambda: (
                sum("best/val/accuracy" in tags or "best/val/loss" in tags for tags in get("scalars/tags").values())
                == 4
            ),
            server,
        )
        wait_for(lambda: len(get("images/tags")) == 3, server)
        tags = set(get("scalars/tags")["lenet"])
        assert {"train/lr", "train/grad_norm", *(key for key in run.metrics if "/" in key)} <= tags
        assert [step for _, step, _ in get("scalars/scalars", run="lenet", tag="train/loss")] == list(range(1, 47))
        assert get("scalars/scalars", run="lenet", tag="test/loss")[0][2] == pytest.approx(run.metrics["test/loss"])
        assert "weights/conv1.weight" in get("histograms/tags")["lenet"]
        assert set(get("images/tags")["lenet"]) == {"val/confusion_matrix", "val/worst_mistakes"}
        assert set(get("images/tags")["table"]) == {"val/predicted_vs_true"}
        assert b"conv2" in get("graphs/graph", run="lenet")
        config = get("text/text", run="table", tag="config/text_summary")[0]["text"]
        assert "&lt;b&gt;" in config and "<b>" not in config

        request = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"], "sliceSize": 10}
        groups = {group["name"]: group for group in get("hparams/session_groups", request)["sessionGroups"]}
        assert (groups["lenet"]["hparams"]["model"], groups["lenet"]["hparams"]["optim.lr"]) == ("lenet", 0.005)
        values = {value["name"]["tag"]: value["value"] for value in groups["lenet"]["metricValues"]}
        assert values["best/val/accuracy"] == pytest.approx(run.metrics["val/accuracy"]) and "hp_metric" not in values
        assert [groups[f"sweep/trial_00{n}"]["hparams"] for n in (0, 1)] == [{"optim.lr": 0.1}, {"optim.lr": 0.01}]
        assert "Choose another with --port" in cli("board", "--port", urllib.parse.urlparse(url).port)[2]
    finally:
        server.send_signal(signal.SIGINT)
        err = server.communicate(timeout=30)[1]
    assert (server.returncode, len(err.splitlines())) == (130, 1)
