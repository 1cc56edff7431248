import pytest

from softleap._support import memory

VERSIONS = {
    "0::/pod/job": ("pod", "memory.max", "memory.current", "inactive_file"),
    "4:memory:/pod/job": (
        "memory/pod",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


@pytest.mark.parametrize("line", VERSIONS)
def test_a_containers_limit_counts_less_what_it_uses_but_for_cache(tmp_path, line):
    folder, limit, used, cache = VERSIONS[line]
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"7:cpu,cpuacct:/\n{line}\n")
    group = tmp_path / "sys/fs/cgroup" / folder
    (group / "job").mkdir(parents=True)
    (group / "job" / limit).write_text("max\n")
    for name, text in {
        limit: "5000\n",
        used: "4000\n",
        "memory.stat": f"anon 1\n{cache} 500\n",
    }.items():
        (group / name).write_text(text)
    assert memory.available_bytes(tmp_path) == 1500
    assert memory.available_bytes(tmp_path / "no container") > 2**20
