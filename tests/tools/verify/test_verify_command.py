import json
import os

from support.command import TINY_MODEL, phalanx, refusal, write_tiny_run

HUGE = {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 4, "num_hidden_layers": 81}
CLUSTER = ["layout={tp: 8, pp: 16}", "cluster={nodes: 16, ranks_per_node: 8}", "data.seq_len=4095"]


def test_a_cluster_job_is_checked_through_its_twin_without_data_and_leaves_nothing(tmp_path):
    run_file = write_tiny_run(tmp_path)
    (tmp_path / "corpus.txt").unlink()
    (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | HUGE))
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}

    ended = phalanx("verify", run_file, *CLUSTER, "--max-ranks", 4, "--json", env=environment)

    answer = json.loads(ended.stdout)
    assert (answer["status"], answer["ranks"], answer["twin"]["ranks"], answer["device"]) == ("passed", 128, 4, "cpu")
    assert answer["twin"]["shrunk"]["pp"] == {"real": 16, "twin": 2}
    assert "there are fewer KV heads than tp" in answer["twin"]["kept"]
    assert 0 < answer["errors"]["gradient"] < 1e-10
    assert "fp64 for train.precision: fp32" in ended.stderr and "PASSED" in ended.stderr
    assert not (tmp_path / "run").exists() and not list(scratch.glob("phalanx*"))


def test_too_few_ranks_for_the_axes_are_refused(tmp_path):
    message = refusal("verify", write_tiny_run(tmp_path), "layout.tp=2", "--max-ranks", 3, "--json")
    assert "Raise --max-ranks to 4" in message
