from pathlib import Path

ROWS, COLS, ENDS = 100, 96, [44, 44, 100]


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
