"""The addresses at which files are mapped. Their pages are no part of `used` until they are written to."""

from guardtrain.sensing.process import SHARED_PATHS, USE_PROC


def file_mappings() -> list[range]:
    if not USE_PROC:
        return []
    with open("/proc/self/maps", "rb") as maps:
        rows = (line.split(maxsplit=5) for line in maps)
        of_files = (row[0] for row in rows if row[-1].startswith(b"/") and not row[-1].startswith(SHARED_PATHS))
        return [range(*(int(address, 16) for address in each.split(b"-"))) for each in of_files]
