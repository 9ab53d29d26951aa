import csv
from dataclasses import replace
from operator import attrgetter

import pytest
from support.outside import shared_file

from phalanx.errors import InputError
from phalanx.plan.cluster.hardware import Link, MatmulRate, load_hardware, write_hardware


@pytest.mark.parametrize(
    ("name", "accelerator", "tiles"),
    [
        ("a100-40gb", "A100 SXM 40GB", 1),
        ("a100-80gb", "A100 SXM 80GB", 1),
        ("h100-sxm", "H100 SXM", 1),
        ("h200", "H200 SXM", 1),
        ("b200", "B200 SXM", 1),
        ("mi300x", "MI300X", 1),
        ("max-1550", "Intel Max 1550 (card, 2 tiles)", 2),
    ],
)
def test_built_in_machines_match_the_published_table(name, accelerator, tiles):
    with shared_file("data/runs/hardware.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["accelerator"] == accelerator)
    hardware = load_hardware(name.upper())
    ours = hardware.memory_bytes / 2**30, hardware.bf16_flops / 1e12, hardware.memory_bandwidth / 1e9
    theirs = [float(row[column]) / tiles for column in ("memory_gb", "bf16_dense_tflops", "hbm_gb_s")]
    assert ours == pytest.approx(theirs, rel=0.02)
    assert hardware.rail_link.bandwidth * 8e-9 == pytest.approx(float(row["nic_gbit_s_per_gpu"]) / tiles)


def test_a_file_as_people_save_it_changes_only_what_it_names(tmp_path):
    path = tmp_path / "ours.yaml"
    path.write_bytes(b"\xef\xbb\xbflike: H200\r\nrail_link: {bandwidth: 125e8}\r\ndevices_per_node: 4\r\n")
    h200 = load_hardware("h200")
    slow = Link(12.5e9, h200.rail_link.latency)
    assert load_hardware(path) == replace(h200, name="ours", rail_link=slow, devices_per_node=4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "like: h200\nbf16_flops: 98.9e12",
            {"best_matmul_flops": 79.45e12, "fp32_flops": 6.7e12, "fp64_flops": 6.7e12},
        ),
        ("like: h200\nbf16_flops: 148e12\nbest_matmul_flops: 140e12", {"best_matmul_flops": 140e12}),
        ("like: b200\nfp32_flops: 150e12", {"best_matmul_flops": 1745e12, "fp64_flops": 74e12}),
        ("like: mi300x\nnode_link: {bandwidth: 896e9}", {"peer_bandwidth": 128e9}),
        ("like: mi300x\npeer_bandwidth: 128e9", {"node_link.bandwidth": 896e9}),
    ],
)
def test_a_changed_figure_carries_those_that_depend_on_it(tmp_path, text, expected):
    (tmp_path / "ours.yaml").write_text(text)
    hardware = load_hardware(tmp_path / "ours.yaml")
    assert {key: attrgetter(key)(hardware) for key in expected} == pytest.approx(expected)


def test_a_written_file_reads_back(tmp_path):
    hardware = replace(load_hardware("mi300x"), matmuls=(MatmulRate("bf16", 512, 64, 128, 3.5e14),))
    write_hardware(hardware, tmp_path / "new" / "measured.yaml")
    assert load_hardware(tmp_path / "new" / "measured.yaml") == hardware


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("like: h100", "like is"),
        ("like: h200\nmemory_byts: 1e9", "Did you mean memory_bytes"),
        ("like: h200\nbf16_flops: -1", "bf16_flops"),
        ("like: h200\nbf16_flops: .nan", "bf16_flops"),
        ("like: h200\nnode_link: 5", "node_link must hold keys"),
        ("like: h200\noversubscription: 0.14", "Write 7"),
        ("like: h200\nprice_per_hour: [3, 2]", "lower figure first"),
        ("like: h200\nbest_matmul_flops: 2e15", "best_matmul_flops .* above the peak"),
        ("like: h200\nmatmuls: [{precision: fp32, rows: 8, inner: 8, columns: 8, flops: 1e14}]", "fp32_flops"),
        ("like: h200\nversion: 2", "Upgrade"),
        ("bf16_flops: 1e14", "memory_bytes"),
        ("- h200", "keys and values"),
    ],
)
def test_a_bad_file_is_refused_by_its_key(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"bad.yaml.*{message}"):
        load_hardware(tmp_path / "bad.yaml")


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean h100-sxm"):
        load_hardware("h100-smx")
