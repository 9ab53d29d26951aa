"""`phalanx doctor`: a real examination, and that its checks notice faults."""

import json
import os
from dataclasses import asdict, replace

import pytest
import torch
from support.command import phalanx, refusal, write_tiny_run
from torch.overrides import TorchFunctionMode

from phalanx.errors import InputError
from phalanx.health.scans import Scan
from phalanx.plan.cluster.hardware import load_hardware
from phalanx.runtime.process.devices import Devices
from phalanx.tools.doctor.check import diagnose
from phalanx.tools.doctor.peers import compare_with_peers, read_peers
from phalanx.tools.doctor.readings import DoctorReadings, MatmulCase, sustained
from phalanx.tools.doctor.scan import check_matmul, check_memory, scan

CPU = torch.device("cpu")


def test_what_doctor_measures_serves_the_planner(tmp_path):
    env, out = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, tmp_path / "node.yaml"
    words = ["--device", "cpu", "--ranks", 2, "--seconds", 1, "--out", out, "--json"]
    (chip := tmp_path / "hwmon0").mkdir()
    (chip / "fan1_input").write_text("4200")
    peers = [tmp_path / f"{name}.json" for name in "ab"]
    for file in peers:
        file.write_text(json.dumps({"version": 1, "node": file.stem, "scan": asdict(Scan("other", "bits", 1e20))}))
    env["PHALANX_HWMON"] = str(tmp_path)
    printed = phalanx("doctor", *words, "--node", "c", "--peers", *peers, env=env).stdout
    found = json.loads(printed)
    assert found["telemetry"] == {"hwmon0 fan1": {"rpm": 4200}} and "0 of 2 peers" in " ".join(found["notes"])
    (saved := tmp_path / "c.json").write_text(printed)
    assert list(read_peers([*peers, saved, saved], "a")) == ["b", "c"]
    with pytest.raises(InputError, match="holds no result"):
        read_peers([out], "a")
    assert (found["status"], found["faults"], found["ranks"]) == ("passed", [], 2)
    hardware = load_hardware(out)
    assert {rate.precision for rate in hardware.matmuls} == {"fp32", "bf16", "fp64"}
    assert hardware.node_link.bandwidth == found["hardware"]["node_link"]["bandwidth"]

    run_file = write_tiny_run(tmp_path)
    plans = [phalanx("plan", run_file, "--hardware", name, "--json", env=env).stdout for name in ("local", out)]
    # The lines to paste name the hardware as it was asked for.
    assert plans[0] == plans[1].replace(f'\\"{out}\\"', "local") and json.loads(plans[0])["hardware"] == "local"


def test_a_folder_is_refused_before_measuring(tmp_path):
    assert "is a folder" in refusal("doctor", "--out", tmp_path)


def test_a_rate_is_what_a_long_job_would_get_and_one_stall_does_not_spoil_it():
    assert sustained([100, 100, 100, 60, 60]) == pytest.approx(5 / (3 / 100 + 2 / 60))
    assert sustained([100, 100, 100, 100, 1]) > 80


class OneWrongValue(TorchFunctionMode):
    def __init__(self, operation):
        super().__init__()
        self.operation = operation

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function.__name__ == self.operation:
            result.view(-1)[77] += 1
        return result


@pytest.mark.parametrize(
    ("operation", "check", "argument"),
    [
        ("matmul", check_matmul, torch.bfloat16),
        ("matmul", check_matmul, torch.float32),
        ("clone", check_memory, 1000),
    ],
)
def test_one_wrong_value_is_found(operation, check, argument):
    assert not list(check(argument, CPU))
    with OneWrongValue(operation):
        assert len(list(check(argument, CPU))) == 1


def test_a_wrong_value_that_no_known_answer_covers_is_outvoted_by_two_peers():
    sound = replace(scan("cpu", 0), flops=1.0)
    with OneWrongValue("softmax"):
        odd = replace(scan("cpu", 0), flops=1.0)
    assert not odd.faults and not compare_with_peers(odd, {"a": sound})[0]
    assert "other bits" in compare_with_peers(odd, {"a": sound, "b": sound})[0][0]
    faults, notes = compare_with_peers(sound, {"a": sound, "b": odd})
    assert not faults and "Node b is suspect" in notes[-1]


def test_a_slow_or_faulty_rank_is_named_and_the_slowest_sets_the_rates():
    def readings(speed, *faults):
        matmuls = {MatmulCase(precision, 8, 8, 8): speed * 1e9 for precision in ("fp32", "bf16")}
        return DoctorReadings(matmuls | {"memory": 1e9, "operators": 1e5}, list(faults))

    found = diagnose(Devices("cpu"), [readings(1), readings(0.5), readings(1, "memory is wrong")])
    assert found.faults == ["rank 2: memory is wrong"] and found.hardware.fp32_flops == 0.5e9
    assert [note[:24] for note in found.notes] == ["Rank 1 multiplies at 50%"]
