import pytest
from ncu_report import REPORT

from kopt.profile import ncu

TEXT = REPORT.read_text()


def test_a_report_gives_each_launch_s_figures():
    strided, plain, product = ncu.parse(TEXT)
    assert (strided.name, strided.duration_us) == ("strided_copy", 127.232)
    assert (strided.compute_sol, strided.memory_sol, strided.occupancy) == (9.07, 93.01, 85.32)
    assert (plain.registers, plain.shared_bytes) == (18, 0)
    assert (product.shared_bytes, product.grid, product.block) == (67584, "(16, 32, 1)", "(256, 1, 1)")


def test_three_rules_are_kept_global_before_local_and_then_by_estimate():
    assert [(rule.name, rule.scope, rule.speedup) for rule in ncu.parse(TEXT)[2].advice] == [
        ("LaunchConfiguration", "global", 25.0),
        ("UncoalescedSharedAccess", "global", 11.8),
        ("TheoreticalOccupancy", "local", 87.5),
    ]


def test_a_rule_without_an_estimate_comes_last_and_compression_is_never_advised():
    rows = [line for line in TEXT.splitlines() if '"CPIStall"' not in line and '"IssueSlotUtilization"' not in line]
    advice = ncu.parse("\n".join(rows))[1].advice
    assert [rule.name for rule in advice] == ["AchievedOccupancy", "HighPipeUtilization", "SOLBottleneck"]
    assert advice[2].speedup is None and "than Compute: Check memory replay" in advice[2].text


def test_advice_is_short_and_keeps_the_finding_without_boilerplate():
    texts = [rule.text for kernel in ncu.parse(TEXT) for rule in kernel.advice]
    assert len(texts) == 9 and all(len(text) <= 300 for text in texts)
    assert not [text for text in texts if "section" in text or "http" in text or " table " in text]
    assert "3 full waves and a partial wave of 117" in texts[6]


def test_messages_around_the_table_and_unmeasured_values_are_passed_over():
    text = "==WARNING== Could not deploy stock sections\n" + TEXT.replace('"93.01"', '"n/a"').replace('"9.07"', '"nan"')
    first = ncu.parse(text)[0]
    assert (first.memory_sol, first.compute_sol, first.registers) == (None, None, 30)


@pytest.mark.parametrize("text", ["", "==WARNING== No kernels were profiled.", '"a","b"\n"1","2"', TEXT.split("\n")[0]])
def test_output_without_a_timed_launch_is_a_failure(text):
    with pytest.raises(ncu.NcuFailed):
        ncu.parse(text)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
        ("void at::native::(anonymous namespace)::cat<float, (int)4>(float *, Sizes<int>)", "cat"),
        ("void cutlass::Kernel2<cutlass_80_sgemm_128x64>(T1::Params)", "Kernel2<cutlass_80_sgemm_128x64>"),
        ("void at::elementwise<4, at::FillFunctor<float>, std::array<char *, 1>>(int, T2)", "elementwise<FillFunctor>"),
        ("void ns::cut_off<a::b<float", "cut_off"),
        ("k" * 200, "k" * 93 + "..."),
    ],
)
def test_template_names_are_shortened(name, short):
    assert ncu.short_name(name) == short


@pytest.mark.parametrize("suffix", ["ncu-rep", "ncu-repz"])
def test_the_report_is_found_under_the_suffix_that_ncu_gives_it(tmp_path, suffix):
    script = tmp_path / "ncu"
    script.write_text(
        '#!/bin/sh\n[ "$1" = --import ] && exec cat "$2"\n'
        f'while [ "$1" != -o ]; do shift; done; cp "{REPORT}" "$2.{suffix}"\n'
    )
    script.chmod(0o755)
    assert ncu.profile(str(script), ["target"], tmp_path, 60) == ncu.parse(TEXT)
