from fastfagcn.kernels.cache_use import CpuCaches, read_cpu_caches


def test_cache_sizes_are_read_from_the_system_or_assumed(tmp_path):
    assert read_cpu_caches(tmp_path) == CpuCaches()
    for index, (level, size) in enumerate([(1, "48K"), (1, "32K"), (2, "2048K"), (3, "107520K")]):
        folder = tmp_path / f"index{index}"
        folder.mkdir()
        (folder / "level").write_text(f"{level}\n")
        (folder / "size").write_text(f"{size}\n")
    assert read_cpu_caches(tmp_path) == CpuCaches(core=2 << 20, shared=105 << 20)
