"""Folders that look like /proc and a cgroup mount. No real cgroup is touched."""

from guardtrain.sensing import limits


def mount(tmp_path, monkeypatch, membership, mounts):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    lines = [
        f"40 36 0:36 {root} {str(point).replace(' ', chr(92) + '040')} rw - {kind}" for root, point, kind in mounts
    ]
    (tmp_path / "proc/self/mountinfo").write_text("\n".join(lines))
    monkeypatch.setattr(limits, "PROC", tmp_path / "proc")


def write_v2(folder, limit, usage, cache=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "memory.max").write_text(f"{limit}\n")
    (folder / "memory.current").write_text(f"{usage}\n")
    (folder / "memory.stat").write_text(f"anon 1\nfile {cache + 7}\nshmem 7\ninactive_file {cache}\nactive_file 0\n")


def write_v1(folder, limit, usage, cache=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "memory.limit_in_bytes").write_text(f"{limit}\n")
    (folder / "memory.usage_in_bytes").write_text(f"{usage}\n")
    (folder / "memory.stat").write_text(f"inactive_file 1\ntotal_inactive_file 0\ntotal_active_file {cache}\n")
